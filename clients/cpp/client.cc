#include "clients/cpp/client.h"

#include <arpa/inet.h>
#include <grpcpp/impl/client_unary_call.h>

#include <utility>

#include "base/status.h"
#include "bitsift/v1/admin.grpc.pb.h"
#include "bitsift/v1/inference.grpc.pb.h"
#include "clients/cpp/channel.h"
#include "grpc/health/v1/health.pb.h"

namespace bitsift {
namespace {

using Stub = v1::Inference::Stub;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

// What protoc would generate. The build has only this service's messages, as gRPC has the rest.
struct HealthStub {
  grpc::Status Check(grpc::ClientContext* context, const HealthCheckRequest& request,
                     HealthCheckResponse* response) {
    const grpc::internal::RpcMethod method("/grpc.health.v1.Health/Check",
                                           grpc::internal::RpcMethod::NORMAL_RPC);
    return grpc::internal::BlockingUnaryCall(channel.get(), method, context, request, response);
  }

  std::shared_ptr<grpc::Channel> channel;
};

void Apply(const std::string& api_key, const CallOptions& options, grpc::ClientContext& context) {
  AddKey(api_key, context);
  if (options.timeout) context.set_deadline(std::chrono::system_clock::now() + *options.timeout);
}

class GrpcReplyStream final : public ReplyStream {
 public:
  GrpcReplyStream(Stub& stub, const v1::GenerateRequest& request, const std::string& api_key,
                  const CallOptions& options) {
    Apply(api_key, options, context_);
    reader_ = stub.Generate(&context_, request);
  }

  ~GrpcReplyStream() override {
    if (!ended_) context_.TryCancel();
  }

  std::optional<v1::GenerateResponse> Next() override {
    if (ended_) return std::nullopt;
    if (v1::GenerateResponse piece; reader_->Read(&piece)) return piece;
    ended_ = true;
    status_ = FromGrpc(reader_->Finish());
    return std::nullopt;
  }

  absl::Status status() const override { return status_; }

  void Cancel() override { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> reader_;
  bool ended_ = false;
  absl::Status status_;
};

}  // namespace

void AppendPiece(const v1::GenerateResponse& piece, v1::GenerateResponse& reply) {
  // Merging appends to repeated fields, but replaces a string.
  std::string text = std::move(*reply.mutable_text());
  reply.MergeFrom(piece);
  text += piece.text();
  reply.set_text(std::move(text));
}

bool IsLocalAddress(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  if (in_addr number = {}; inet_pton(AF_INET, host.c_str(), &number) == 1) {
    return host.starts_with("127.") || host == "0.0.0.0";
  }
  return host == "localhost" || host == "[::1]" || host == "[::]";
}

struct Client::Connection {
  Connection(const std::shared_ptr<grpc::Channel>& channel, std::string api_key)
      : inference(channel), admin(channel), health{channel}, api_key(std::move(api_key)) {}

  template <typename Service, typename Request, typename Response>
  absl::StatusOr<Response> Call(Service& stub,
                                grpc::Status (Service::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                const Request& request, const CallOptions& options) const {
    grpc::ClientContext context;
    Apply(api_key, options, context);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (!status.ok()) return FromGrpc(status);
    return response;
  }

  Stub inference;
  v1::Admin::Stub admin;
  HealthStub health;
  std::string api_key;
};

Client::Client(const std::string& address) : Client(address, ClientOptions()) {}

Client::Client(const std::string& address, const ClientOptions& options)
    : connection_(std::make_unique<Connection>(OpenChannel(address, options), options.api_key)) {}

Client::Client(Client&&) noexcept = default;

Client::~Client() = default;

absl::StatusOr<Client> Client::Create(const std::string& address, const ClientOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return Client(address, options);
}

std::unique_ptr<ReplyStream> Client::Generate(const v1::GenerateRequest& request,
                                              const CallOptions& options) const {
  return std::make_unique<GrpcReplyStream>(connection_->inference, request, connection_->api_key,
                                           options);
}

absl::StatusOr<v1::ScoreResponse> Client::Score(const v1::ScoreRequest& request,
                                                const CallOptions& options) const {
  return connection_->Call(connection_->inference, &Stub::Score, request, options);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::TokenizeRequest& request,
                                                      const CallOptions& options) const {
  return connection_->Call(connection_->inference, &Stub::Tokenize, request, options);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(const v1::DetokenizeRequest& request,
                                                          const CallOptions& options) const {
  return connection_->Call(connection_->inference, &Stub::Detokenize, request, options);
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels(const CallOptions& options) const {
  return connection_->Call(connection_->inference, &Stub::ListModels, v1::ListModelsRequest(),
                           options);
}

absl::StatusOr<bool> Client::CheckHealth(Probe probe, const CallOptions& options) const {
  HealthCheckRequest request;
  if (probe == Probe::kLiveness) request.set_service("liveness");
  ASSIGN_OR_RETURN(const HealthCheckResponse response,
                   connection_->Call(connection_->health, &HealthStub::Check, request, options));
  return response.status() == HealthCheckResponse::SERVING;
}

absl::StatusOr<v1::LoadModelResponse> Client::LoadModel(const v1::LoadModelRequest& request,
                                                        const CallOptions& options) const {
  return connection_->Call(connection_->admin, &v1::Admin::Stub::LoadModel, request, options);
}

absl::StatusOr<v1::UnloadModelResponse> Client::UnloadModel(const v1::UnloadModelRequest& request,
                                                            const CallOptions& options) const {
  return connection_->Call(connection_->admin, &v1::Admin::Stub::UnloadModel, request, options);
}

}  // namespace bitsift
