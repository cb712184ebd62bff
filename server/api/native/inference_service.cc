#include "server/api/native/inference_service.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <type_traits>
#include <utility>
#include <vector>

#include "base/status.h"
#include "bitsift/v1/inference.grpc.pb.h"
#include "server/api/native/messages.h"
#include "server/api/transport/grpc/grpc_call.h"
#include "server/serving/calls/call.h"

namespace bitsift::api {
namespace {

// Whether a message that is not yet parsed has this field.
bool HasField(grpc::ByteBuffer bytes, int number) {
  using Wire = google::protobuf::internal::WireFormatLite;
  grpc::ProtoBufferReader reader(&bytes);
  google::protobuf::io::CodedInputStream input(&reader);
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
    if (Wire::GetTagFieldNumber(tag) == number) return true;
    if (!Wire::SkipField(&input, tag)) break;
  }
  return false;
}

// Such as those of a client that is newer than the server.
void LogUnknownFields(const google::protobuf::Message& message, serving::CallLog& log) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  for (int i = 0; i < unknown.field_count(); ++i) {
    log.AddUnknownField(absl::StrFormat("%s.%d", message.GetTypeName(), unknown.field(i).number()));
  }
}

// A call that needs no engine.
class PlainCall final : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  using GrpcCall::GrpcCall;

  template <typename Message>
  PlainCall* Start(grpc::ByteBuffer& response) {
    Begin(serving::Right::kUse, [this, &response] {
      if (std::is_same_v<Message, v1::TokenizeRequest> &&
          HasField(scope().request, v1::TokenizeRequest::kChatFieldNumber)) {
        RETURN_IF_ERROR(serving::CheckRequestSize(server().models, scope().request.Length()));
      }
      Message message;
      RETURN_IF_ERROR(Parse(message));
      if constexpr (std::is_same_v<Message, v1::ListModelsRequest>) {
        End<v1::ListModelsResponse>(ListModels(server().models), response);
      } else {
        ASSIGN_OR_RETURN(const serving::ModelRegistry::Lease model,
                         call().FindModel(message.model()));
        End(Answer(*model, message), response);
      }
      return absl::OkStatus();
    });
    return this;
  }
};

// A call that runs a request on an engine.
template <typename Reactor>
class EngineCall : public GrpcCall<Reactor> {
 public:
  using GrpcCall<Reactor>::GrpcCall;

  template <typename Message>
  EngineCall* Start() {
    this->Begin(serving::Right::kUse, [this] {
      const GrpcScope& scope = this->scope();
      const size_t request_bytes = scope.request.Length();
      RETURN_IF_ERROR(serving::CheckRequestSize(scope.server.models, request_bytes));
      Message message;
      RETURN_IF_ERROR(this->Parse(message));
      RETURN_IF_ERROR(this->call().FindModel(message.model()).status());
      LogUnknownFields(message, scope.server.call_log);
      serving::Submission submission = {.model = message.model()};
      // A score comes in one part, and does not use the prefix cache.
      if constexpr (std::is_same_v<Message, v1::GenerateRequest>) {
        submission.cache_salt = message.cache_salt();
        submission.stream = true;
      }
      ASSIGN_OR_RETURN(submission.settings, ToRequest(message));
      submission.settings.deadline = absl::FromChrono(scope.context.deadline());
      submission.inputs.push_back(std::exchange(submission.settings.input, {}));
      this->call().Submit(std::move(submission), request_bytes, [this] { AwaitOutput(); });
      return absl::OkStatus();
    });
    return this;
  }

 protected:
  void AwaitOutput() {
    this->call().OnReady([this] {
      std::vector<engine::Output> choices = this->call().Take();
      if (choices.empty()) return this->End(this->call().status());  // It was refused.
      OnOutput(std::move(choices.front()));
    });
  }

 private:
  virtual void OnOutput(engine::Output output) = 0;
};

class ScoreCall final : public EngineCall<grpc::ServerUnaryReactor> {
 public:
  ScoreCall(const GrpcScope& scope, grpc::ByteBuffer& response)
      : EngineCall(scope), response_(response) {}

 private:
  void OnOutput(engine::Output output) override {
    if (!call().status().ok()) return End(call().status());
    End<v1::ScoreResponse>(ToScoreResponse(output), response_);
  }

  grpc::ByteBuffer& response_;
};

// One write is in flight at a time. What the engine makes meanwhile waits in the reply, and goes
// out as one message, so a slow reader costs no thread and holds up no one else.
class GenerateCall final : public EngineCall<grpc::ServerWriteReactor<grpc::ByteBuffer>> {
 public:
  using EngineCall::EngineCall;

  void OnWriteDone(bool ok) override {
    call().StopSending();
    if (!ok) {
      // The call runs on to its end, which has the usage for the log.
      reader_left_ = true;
      OnCancel();
    }
    Continue();
  }

 private:
  void OnOutput(engine::Output output) override {
    const bool is_bare_error = !call().status().ok() && output.token_ids.empty() &&
                               output.text.empty() && output.reasoning.empty();
    if (reader_left_ || is_bare_error) return Continue();
    const absl::Status status = Serialize(ToGenerateResponse(std::move(output)), message_);
    if (!status.ok()) return End(status);
    call().StartSending(message_.Length());
    StartWrite(&message_);
  }

  void Continue() {
    if (!call().finished()) return AwaitOutput();
    End(reader_left_ ? absl::CancelledError() : call().status());
  }

  grpc::ByteBuffer message_;
  bool reader_left_ = false;
};

using RawInferenceService = v1::Inference::WithRawCallbackMethod_Generate<
    v1::Inference::WithRawCallbackMethod_Score<v1::Inference::WithRawCallbackMethod_Tokenize<
        v1::Inference::WithRawCallbackMethod_Detokenize<
            v1::Inference::WithRawCallbackMethod_ListModels<v1::Inference::Service>>>>>;

class InferenceService final : public RawInferenceService {
 public:
  using Bytes = grpc::ByteBuffer;
  using Context = grpc::CallbackServerContext;

  explicit InferenceService(serving::ServerState& server) : server_(server) {}

  grpc::ServerWriteReactor<Bytes>* Generate(Context* context, const Bytes* request) override {
    auto* call = new GenerateCall({server_, *context, *request, "Generate"});
    return call->Start<v1::GenerateRequest>();
  }

  grpc::ServerUnaryReactor* Score(Context* context, const Bytes* request,
                                  Bytes* response) override {
    auto* call = new ScoreCall({server_, *context, *request, "Score"}, *response);
    return call->Start<v1::ScoreRequest>();
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const Bytes* request,
                                     Bytes* response) override {
    auto* call = new PlainCall({server_, *context, *request, "Tokenize"});
    return call->Start<v1::TokenizeRequest>(*response);
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const Bytes* request,
                                       Bytes* response) override {
    auto* call = new PlainCall({server_, *context, *request, "Detokenize"});
    return call->Start<v1::DetokenizeRequest>(*response);
  }

  grpc::ServerUnaryReactor* ListModels(Context* context, const Bytes* request,
                                       Bytes* response) override {
    auto* call = new PlainCall({server_, *context, *request, "ListModels"});
    return call->Start<v1::ListModelsRequest>(*response);
  }

 private:
  serving::ServerState& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(serving::ServerState& server) {
  return std::make_unique<InferenceService>(server);
}

}  // namespace bitsift::api
