#include "server/api/kserve/service.h"

#include <utility>

#include "base/status.h"
#include "inference/kserve.grpc.pb.h"
#include "server/api/kserve/generation.h"
#include "server/api/kserve/stream.h"
#include "server/api/kserve/tensors.h"
#include "server/serving/calls/call.h"

namespace bitsift::api::kserve {
namespace {

using Bytes = grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;

// A call that asks about the server or a model, and needs no engine.
class Inquiry final : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  using GrpcCall::GrpcCall;

  // `answer` gets the name of the model that the request names, or why there is none. The three
  // requests about a model have the same fields, and the request about the server has none.
  template <typename Response>
  Inquiry* Start(
      Bytes& response,
      std::function<absl::StatusOr<Response>(const absl::StatusOr<std::string>&)> answer) {
    Begin(serving::Right::kUse, [this, &response, answer = std::move(answer)] {
      inference::ModelMetadataRequest request;
      RETURN_IF_ERROR(Parse(request));
      End(answer(NameOfModel(request)), response);
      return absl::OkStatus();
    });
    return this;
  }

 private:
  absl::StatusOr<std::string> NameOfModel(const inference::ModelMetadataRequest& request) {
    ASSIGN_OR_RETURN(const serving::ModelRegistry::Lease model, call().FindModel(request.name()));
    RETURN_IF_ERROR(CheckVersion(request.version()));
    return model->name();
  }
};

class InferCall final : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  InferCall(const GrpcScope& scope, Bytes& response) : GrpcCall(scope), response_(response) {}

  InferCall* Start() {
    Begin(serving::Right::kUse, [this] {
      RETURN_IF_ERROR(serving::CheckRequestSize(server().models, scope().request.Length()));
      inference::ModelInferRequest message;
      RETURN_IF_ERROR(Parse(message));
      const absl::Time deadline = absl::FromChrono(scope().context.deadline());
      ASSIGN_OR_RETURN(serving::Submission submission,
                       generation_.Read(message, deadline, server().call_log));
      call().Submit(std::move(submission), message.ByteSizeLong(),
                    [this] { call().OnReady([this] { Answer(); }); });
      return absl::OkStatus();
    });
    return this;
  }

 private:
  void Answer() {
    if (!call().status().ok()) return End(call().status());
    End<inference::ModelInferResponse>(generation_.TakeResponse(), response_);
  }

  Bytes& response_;
  Generation generation_{call(), /*can_stream=*/false};
};

using Protocol = inference::GRPCInferenceService;
using RawService =
    Protocol::WithRawCallbackMethod_ServerLive<Protocol::WithRawCallbackMethod_ServerReady<
        Protocol::WithRawCallbackMethod_ModelReady<Protocol::WithRawCallbackMethod_ServerMetadata<
            Protocol::WithRawCallbackMethod_ModelMetadata<
                Protocol::WithRawCallbackMethod_ModelInfer<
                    Protocol::WithRawCallbackMethod_ModelStreamInfer<
                        Protocol::WithRawCallbackMethod_ModelConfig<Protocol::Service>>>>>>>>;

class KserveService final : public RawService {
 public:
  using Reactor = grpc::ServerUnaryReactor;
  using Name = absl::StatusOr<std::string>;

  explicit KserveService(serving::ServerState& server) : server_(server) {}

  Reactor* ServerLive(Context* context, const Bytes* /*request*/, Bytes* response) override {
    inference::ServerLiveResponse answer;
    answer.set_live(server_.health.report().live.ok());
    return AnswerProbe(*context, answer, *response);
  }

  Reactor* ServerReady(Context* context, const Bytes* /*request*/, Bytes* response) override {
    inference::ServerReadyResponse answer;
    answer.set_ready(server_.health.report().ready.ok());
    return AnswerProbe(*context, answer, *response);
  }

  Reactor* ModelReady(Context* context, const Bytes* request, Bytes* response) override {
    auto* call = new Inquiry({server_, *context, *request, "ModelReady"});
    return call->Start<inference::ModelReadyResponse>(*response, [this](const Name& model) {
      inference::ModelReadyResponse answer;
      answer.set_ready(model.ok() && server_.health.report().ready.ok());
      return answer;
    });
  }

  Reactor* ServerMetadata(Context* context, const Bytes* request, Bytes* response) override {
    auto* call = new Inquiry({server_, *context, *request, "ServerMetadata"});
    return call->Start<inference::ServerMetadataResponse>(*response, [](const Name& /*model*/) {
      inference::ServerMetadataResponse answer;
      answer.set_name("bitsift");
      answer.set_version(BITSIFT_VERSION);
      answer.add_extensions("model_configuration");
      answer.add_extensions("parameters");
      return answer;
    });
  }

  Reactor* ModelMetadata(Context* context, const Bytes* request, Bytes* response) override {
    return Describe({server_, *context, *request, "ModelMetadata"}, *response, Metadata);
  }

  Reactor* ModelConfig(Context* context, const Bytes* request, Bytes* response) override {
    return Describe({server_, *context, *request, "ModelConfig"}, *response, Configuration);
  }

  Reactor* ModelInfer(Context* context, const Bytes* request, Bytes* response) override {
    return (new InferCall({server_, *context, *request, "ModelInfer"}, *response))->Start();
  }

  StreamReactor* ModelStreamInfer(Context* context) override {
    return StartStream(server_, *context);
  }

 private:
  // As the health service does: with no key, and no line in the log.
  static Reactor* AnswerProbe(Context& context, const google::protobuf::Message& answer,
                              Bytes& response) {
    Reactor* reactor = context.DefaultReactor();
    reactor->Finish(ToGrpc(Serialize(answer, response)));
    return reactor;
  }

  template <typename Response>
  static Reactor* Describe(const GrpcScope& scope, Bytes& response,
                           Response (*describe)(const std::string&)) {
    return (new Inquiry(scope))
        ->Start<Response>(response, [describe](const Name& model) -> absl::StatusOr<Response> {
          RETURN_IF_ERROR(model.status());
          return describe(*model);
        });
  }

  serving::ServerState& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(serving::ServerState& server) {
  return std::make_unique<KserveService>(server);
}

}  // namespace bitsift::api::kserve
