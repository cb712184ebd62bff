#include "clients/cpp/client.h"

#include <arpa/inet.h>
#include <grpcpp/impl/client_unary_call.h>

#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "bitsift/v1/admin.grpc.pb.h"
#include "bitsift/v1/inference.grpc.pb.h"
#include "clients/cpp/channel.h"
#include "clients/cpp/retries.h"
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

void Apply(const std::string& api_key, const Retries& retries, grpc::ClientContext& context) {
  AddKey(api_key, context);
  context.set_deadline(retries.deadline());
}

class GrpcReplyStream final : public ReplyStream {
 public:
  GrpcReplyStream(Stub stub, v1::GenerateRequest request, std::string api_key, Retries retries)
      : stub_(std::move(stub)),
        request_(std::move(request)),
        api_key_(std::move(api_key)),
        retries_(retries) {
    Attempt(Retries::Clock::now());
  }

  ~GrpcReplyStream() override {
    if (!ended_) context_->TryCancel();
  }

  std::optional<v1::GenerateResponse> Next() override {
    while (!ended_) {
      if (v1::GenerateResponse piece; reader_->Read(&piece)) {
        begun_ = true;
        return piece;
      }
      status_ = FromGrpc(reader_->Finish());
      const auto again = begun_ ? std::nullopt : retries_.After(status_);
      ended_ = !again;
      if (again) Attempt(*again);
    }
    return std::nullopt;
  }

  absl::Status status() const override { return status_; }

  void Cancel() override {
    const absl::MutexLock lock(&mutex_);
    cancelled_ = true;
    context_->TryCancel();
  }

 private:
  void Attempt(Retries::Clock::time_point start) {
    reader_.reset();
    {
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithDeadline(absl::Condition(&cancelled_), absl::FromChrono(start));
      context_.emplace();
      if (cancelled_) context_->TryCancel();
    }
    Apply(api_key_, retries_, *context_);
    reader_ = stub_.Generate(&*context_, request_);
  }

  Stub stub_;
  const v1::GenerateRequest request_;
  const std::string api_key_;
  Retries retries_;

  absl::Mutex mutex_;  // also guards the making of a context
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<grpc::ClientContext> context_;

  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> reader_;
  bool begun_ = false;
  bool ended_ = false;
  absl::Status status_;
};

}  // namespace

void AppendPiece(const v1::GenerateResponse& piece, v1::GenerateResponse& reply) {
  // Merging appends to repeated fields, but replaces a string.
  std::string text = std::move(*reply.mutable_text());
  std::string reasoning = std::move(*reply.mutable_reasoning());
  auto& calls = *reply.mutable_tool_calls();
  const int earlier_calls = calls.size();
  reply.MergeFrom(piece);
  if (earlier_calls > 0 && calls.size() > earlier_calls && calls[earlier_calls].name().empty()) {
    *calls[earlier_calls - 1].mutable_arguments() += calls[earlier_calls].arguments();
    calls.DeleteSubrange(earlier_calls, 1);
  }
  text += piece.text();
  reply.set_text(std::move(text));
  reasoning += piece.reasoning();
  reply.set_reasoning(std::move(reasoning));
}

bool IsLocalAddress(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  if (in_addr number = {}; inet_pton(AF_INET, host.c_str(), &number) == 1) {
    return host.starts_with("127.") || host == "0.0.0.0";
  }
  return host == "localhost" || host == "[::1]" || host == "[::]";
}

struct Client::Connection {
  Connection(const std::shared_ptr<grpc::Channel>& channel, const ClientOptions& options)
      : inference(channel),
        admin(channel),
        health{channel},
        api_key(options.api_key),
        retries(options.retries) {}

  template <typename Service, typename Request, typename Response>
  absl::StatusOr<Response> Call(Service& stub,
                                grpc::Status (Service::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                const Request& request, const CallOptions& options) const {
    Retries attempts(std::is_same_v<Service, Stub> ? retries : 0, options.timeout);
    while (true) {
      grpc::ClientContext context;
      Apply(api_key, attempts, context);
      Response response;
      absl::Status status = FromGrpc((stub.*method)(&context, request, &response));
      if (status.ok()) return response;
      const auto again = attempts.After(status);
      if (!again) return status;
      std::this_thread::sleep_until(*again);
    }
  }

  Stub inference;
  v1::Admin::Stub admin;
  HealthStub health;
  std::string api_key;
  int retries;
};

Client::Client(const std::string& address) : Client(address, ClientOptions()) {}

Client::Client(const std::string& address, const ClientOptions& options)
    : connection_(std::make_unique<Connection>(OpenChannel(address, options), options)) {}

Client::Client(const std::shared_ptr<grpc::Channel>& channel, int retries)
    : connection_(std::make_unique<Connection>(channel, ClientOptions{.retries = retries})) {}

Client::Client(Client&&) noexcept = default;

Client::~Client() = default;

absl::StatusOr<Client> Client::Create(const std::string& address, const ClientOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return Client(address, options);
}

std::unique_ptr<ReplyStream> Client::Generate(const v1::GenerateRequest& request,
                                              const CallOptions& options) const {
  return std::make_unique<GrpcReplyStream>(connection_->inference, request, connection_->api_key,
                                           Retries(connection_->retries, options.timeout));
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
