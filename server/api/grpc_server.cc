#include "server/api/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "grpc/health/v1/health.pb.h"
#include "server/api/inference_service.h"
#include "server/api/limits.h"

namespace bitsift {
namespace {

// Must come before a builder is made.
void EnableHealthAndReflection() {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // gRPC's health service has no descriptors. Reflection finds ours only if they are linked in.
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
}

void SetTransportOptions(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Or a second server would silently take half of the first one's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A long prompt is a long silence, and gRPC by default drops a client that pings during one.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
}

}  // namespace

GrpcServer::GrpcServer(ListenAddress address, ServedModel& model)
    : address_(std::move(address)),
      model_(model),
      service_(MakeInferenceService(model, dispatcher_)) {}

GrpcServer::~GrpcServer() { Stop(absl::ZeroDuration()); }

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const ListenAddress& address,
                                                              ServedModel& model) {
  RETURN_IF_ERROR(CheckCanListen(address));
  std::unique_ptr<GrpcServer> self(new GrpcServer(address, model));
  EnableHealthAndReflection();
  grpc::ServerBuilder builder;
  SetTransportOptions(builder);
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(),
                           &self->address_.port);
  builder.RegisterService(self->service_.get());
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) {
    return absl::UnavailableError("cannot listen on " + address.ToString());
  }
  self->server_->GetHealthCheckService()->SetServingStatus("bitsift.v1.Inference", true);
  return self;
}

void GrpcServer::Stop(absl::Duration grace) {
  if (server_ == nullptr) return;
  const absl::Time deadline = absl::Now() + grace;
  server_->GetHealthCheckService()->Shutdown();
  model_.engine().Drain(deadline);
  // Shutdown would do this wait too, but would also spend all the grace on calls that never end,
  // such as a watch on health.
  dispatcher_.AwaitIdle(deadline);
  constexpr absl::Duration kTimeToSendLastBytes = absl::Milliseconds(500);
  server_->Shutdown(absl::ToChronoTime(absl::Now() + kTimeToSendLastBytes));
  server_.reset();
}

}  // namespace bitsift
