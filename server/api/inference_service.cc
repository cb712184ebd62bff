// Each call is one chain of steps, in which a step starts the next, on whatever thread, and then
// touches the call no more. Only the last step calls Finish, after which gRPC deletes the call. A
// cancel finishes nothing itself: it only hurries the chain, so it cannot race with completion.
//
// Messages come and go as bytes. gRPC would parse even the largest on one of its own few threads,
// and answer one that is malformed with UNIMPLEMENTED and no word of why.
#include "server/api/inference_service.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "base/status.h"
#include "bitsift/v1/inference.grpc.pb.h"
#include "server/api/messages.h"

namespace bitsift {
namespace {

// The two libraries number their codes alike.
grpc::Status ToGrpc(const absl::Status& status) {
  // Clients refuse trailers over 8 KiB, code and all, and a byte may travel as three.
  constexpr size_t kMaxErrorBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxErrorBytes))};
}

absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::Message& message) {
  if (grpc::SerializationTraits<google::protobuf::Message>::Deserialize(&bytes, &message).ok()) {
    return absl::OkStatus();
  }
  return Invalid("the request is not a valid %s: it is malformed, or has text that is not UTF-8",
                 message.GetTypeName());
}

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

grpc::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& bytes) {
  bytes.Clear();
  bool owned = false;
  return grpc::SerializationTraits<google::protobuf::Message>::Serialize(message, &bytes, &owned);
}

// What a call works with. gRPC keeps the context and the request until the call is done.
struct CallScope {
  ServedModel& model;
  Dispatcher& dispatcher;
  grpc::CallbackServerContext& context;
  const grpc::ByteBuffer& request;
};

template <typename Reactor>
class Call : public Reactor {
 public:
  explicit Call(CallScope scope) : scope_(scope) { scope_.dispatcher.CallStarted(); }
  ~Call() override { scope_.dispatcher.CallEnded(); }

  void OnDone() final { delete this; }

 protected:
  const CallScope& scope() const { return scope_; }

  // The first step. If `work` fails, the call ends; otherwise `work` has started the next step.
  void Begin(std::function<absl::Status()> work) {
    const absl::Status accepted =
        scope_.dispatcher.Prepare(scope_.request.Length(), [this, work = std::move(work)] {
          const absl::Status status =
              scope_.context.IsCancelled() ? absl::CancelledError() : work();
          if (!status.ok()) this->Finish(ToGrpc(status));
        });
    if (!accepted.ok()) this->Finish(ToGrpc(accepted));
  }

 private:
  CallScope scope_;
};

// A call that needs no engine.
class PlainCall final : public Call<grpc::ServerUnaryReactor> {
 public:
  using Call::Call;

  template <typename Message>
  PlainCall* Start(grpc::ByteBuffer& response) {
    Begin([this, &response] {
      if (std::is_same_v<Message, v1::TokenizeRequest> &&
          HasField(scope().request, v1::TokenizeRequest::kChatFieldNumber)) {
        RETURN_IF_ERROR(CheckRequestSize(scope().model, scope().request.Length()));
      }
      Message message;
      RETURN_IF_ERROR(Parse(scope().request, message));
      ASSIGN_OR_RETURN(const auto answer, Answer(scope().model, message));
      Finish(Serialize(answer, response));
      return absl::OkStatus();
    });
    return this;
  }
};

// A call that runs a request on the engine.
template <typename Reactor>
class EngineCall : public Call<Reactor> {
 public:
  using Call<Reactor>::Call;

  template <typename Message>
  EngineCall* Start() {
    this->Begin([this] {
      const CallScope& scope = this->scope();
      RETURN_IF_ERROR(CheckRequestSize(scope.model, scope.request.Length()));
      Message message;
      RETURN_IF_ERROR(Parse(scope.request, message));
      RETURN_IF_ERROR(CheckModelName(scope.model, message.model()));
      ASSIGN_OR_RETURN(Request request, ToRequest(message));
      request.deadline = absl::FromChrono(scope.context.deadline());
      ASSIGN_OR_RETURN(Reply reply, scope.model.engine().Submit(request));
      Adopt(std::move(reply));
      AwaitOutput();
      return absl::OkStatus();
    });
    return this;
  }

  // The client has cancelled or gone, or the deadline has passed.
  void OnCancel() final {
    const absl::MutexLock lock(&mutex_);
    cancelled_ = true;
    if (reply_) reply_->Cancel();
  }

 protected:
  void AwaitOutput() {
    reply_->OnReady(
        [this] { this->scope().dispatcher.Send([this] { OnOutput(reply_->Take()); }); });
  }

 private:
  virtual void OnOutput(Output output) = 0;

  void Adopt(Reply reply) {
    const absl::MutexLock lock(&mutex_);
    reply_.emplace(std::move(reply));
    if (cancelled_) reply_->Cancel();
  }

  absl::Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Reply> reply_;  // set once, under the lock, which only OnCancel needs to read it
};

class ScoreCall final : public EngineCall<grpc::ServerUnaryReactor> {
 public:
  ScoreCall(CallScope scope, grpc::ByteBuffer& response) : EngineCall(scope), response_(response) {}

 private:
  // A score comes in one part.
  void OnOutput(Output output) override {
    Finish(output.status.ok() ? Serialize(ToScoreResponse(output), response_)
                              : ToGrpc(output.status));
  }

  grpc::ByteBuffer& response_;
};

// One write is in flight at a time. What the engine makes meanwhile waits in the reply, and goes
// out as one message, so a slow reader costs no thread and holds up no one else.
class GenerateCall final : public EngineCall<grpc::ServerWriteReactor<grpc::ByteBuffer>> {
 public:
  using EngineCall::EngineCall;

  void OnWriteDone(bool ok) override {
    if (!ok) {
      Finish(grpc::Status::CANCELLED);
    } else if (ending_) {
      Finish(ToGrpc(*ending_));
    } else {
      AwaitOutput();
    }
  }

 private:
  void OnOutput(Output output) override {
    if (output.finished) ending_ = output.status;
    if (!output.status.ok() && output.token_ids.empty() && output.text.empty()) {
      Finish(ToGrpc(output.status));
    } else if (grpc::Status status = Serialize(ToGenerateResponse(std::move(output)), message_);
               !status.ok()) {
      Finish(std::move(status));
    } else {
      StartWrite(&message_);
    }
  }

  grpc::ByteBuffer message_;
  std::optional<absl::Status> ending_;
};

using RawService = v1::Inference::WithRawCallbackMethod_Generate<
    v1::Inference::WithRawCallbackMethod_Score<v1::Inference::WithRawCallbackMethod_Tokenize<
        v1::Inference::WithRawCallbackMethod_Detokenize<
            v1::Inference::WithRawCallbackMethod_ListModels<v1::Inference::Service>>>>>;

class InferenceService final : public RawService {
 public:
  using Bytes = grpc::ByteBuffer;
  using Context = grpc::CallbackServerContext;

  InferenceService(ServedModel& model, Dispatcher& dispatcher)
      : model_(model), dispatcher_(dispatcher) {}

  grpc::ServerWriteReactor<Bytes>* Generate(Context* context, const Bytes* request) override {
    return (new GenerateCall(Scope(context, request)))->Start<v1::GenerateRequest>();
  }

  grpc::ServerUnaryReactor* Score(Context* context, const Bytes* request,
                                  Bytes* response) override {
    return (new ScoreCall(Scope(context, request), *response))->Start<v1::ScoreRequest>();
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const Bytes* request,
                                     Bytes* response) override {
    return (new PlainCall(Scope(context, request)))->Start<v1::TokenizeRequest>(*response);
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const Bytes* request,
                                       Bytes* response) override {
    return (new PlainCall(Scope(context, request)))->Start<v1::DetokenizeRequest>(*response);
  }

  grpc::ServerUnaryReactor* ListModels(Context* context, const Bytes* request,
                                       Bytes* response) override {
    return (new PlainCall(Scope(context, request)))->Start<v1::ListModelsRequest>(*response);
  }

 private:
  CallScope Scope(Context* context, const Bytes* request) {
    return {model_, dispatcher_, *context, *request};
  }

  ServedModel& model_;
  Dispatcher& dispatcher_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(ServedModel& model, Dispatcher& dispatcher) {
  return std::make_unique<InferenceService>(model, dispatcher);
}

}  // namespace bitsift
