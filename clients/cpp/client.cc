#include "clients/cpp/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "bitsift/v1/inference.grpc.pb.h"

namespace bitsift {
namespace {

using Stub = v1::Inference::Stub;

// The two libraries number their codes alike.
absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void Apply(const CallOptions& options, grpc::ClientContext& context) {
  if (options.timeout) context.set_deadline(std::chrono::system_clock::now() + *options.timeout);
}

template <typename Request, typename Response>
absl::StatusOr<Response> Call(Stub& stub,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request, const CallOptions& options) {
  grpc::ClientContext context;
  Apply(options, context);
  Response response;
  const grpc::Status status = (stub.*method)(&context, request, &response);
  if (!status.ok()) return FromGrpc(status);
  return response;
}

class GrpcReplyStream final : public ReplyStream {
 public:
  GrpcReplyStream(Stub& stub, const v1::GenerateRequest& request, const CallOptions& options) {
    Apply(options, context_);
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

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  // The tokens of a large text are far more than the 4 MiB that gRPC takes by default.
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC sends even these through $http_proxy, where they would name the proxy's own machine.
  for (const char* local : {"127.", "localhost:", "[::1]:", "0.0.0.0:", "[::]:"}) {
    if (address.starts_with(local)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

void AppendPiece(const v1::GenerateResponse& piece, v1::GenerateResponse& reply) {
  // Merging appends to repeated fields, but replaces a string.
  std::string text = std::move(*reply.mutable_text());
  reply.MergeFrom(piece);
  text += piece.text();
  reply.set_text(std::move(text));
}

struct Client::Connection {
  explicit Connection(const std::string& address) : stub(OpenChannel(address)) {}

  Stub stub;
};

Client::Client(const std::string& address) : connection_(std::make_unique<Connection>(address)) {}

Client::~Client() = default;

std::unique_ptr<ReplyStream> Client::Generate(const v1::GenerateRequest& request,
                                              const CallOptions& options) const {
  return std::make_unique<GrpcReplyStream>(connection_->stub, request, options);
}

absl::StatusOr<v1::ScoreResponse> Client::Score(const v1::ScoreRequest& request,
                                                const CallOptions& options) const {
  return Call(connection_->stub, &Stub::Score, request, options);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::TokenizeRequest& request,
                                                      const CallOptions& options) const {
  return Call(connection_->stub, &Stub::Tokenize, request, options);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(const v1::DetokenizeRequest& request,
                                                          const CallOptions& options) const {
  return Call(connection_->stub, &Stub::Detokenize, request, options);
}

absl::StatusOr<v1::ListModelsResponse> Client::ListModels(const CallOptions& options) const {
  return Call(connection_->stub, &Stub::ListModels, v1::ListModelsRequest(), options);
}

}  // namespace bitsift
