#include "server/api/grpc_server.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <future>
#include <utility>

#include "absl/time/clock.h"
#include "base/locks.h"
#include "base/status.h"
#include "server/api/kserve/service.h"
#include "server/api/native/admin_service.h"
#include "server/api/native/inference_service.h"
#include "server/api/transport/grpc/credentials.h"
#include "server/api/transport/grpc/health_service.h"
#include "server/api/transport/grpc/reflection_service.h"
#include "server/serving/calls/limits.h"

namespace bitsift::api {
namespace {

void SetTransportOptions(grpc::ServerBuilder& builder, int max_calls) {
  builder.SetMaxReceiveMessageSize(serving::kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See inflate.h.
  builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, serving::kMaxHeaderBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(serving::kMaxReceivingBytes));
  // Past HTTP/2's limit a client waits in silence, so --max-streams, which says why, must be lower.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 2 * max_calls + 64);
  // A long prompt is a long silence, and gRPC by default drops a client that pings during one.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // Keepalives end the calls of a client whose machine has vanished in minutes, and not in hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 5 * 60 * 1000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60 * 1000);
}

// The libraries take plain functions, with no argument of ours.
Mutex library_log_mutex;
Log* library_log ABSL_GUARDED_BY(library_log_mutex) = nullptr;

void LogForLibrary(const char* library, const std::string& message) {
  const MutexLock lock(library_log_mutex);
  if (library_log != nullptr)
    library_log->Event(LogLevel::kWarning, library, {{"message", message}});
}

void SetLibraryLog(Log* log) {
  const MutexLock lock(library_log_mutex);
  library_log = log;
}

}  // namespace

GrpcServer::GrpcServer(serving::ServerState& state, serving::ModelAdmin* admin)
    : state_(state),
      admin_(admin),
      services_{MakeInferenceService(state), MakeAdminService(state, admin),
                kserve::MakeService(state),  MakeHealthService(state.health),
                MakeReflectionV1(),          MakeReflectionV1Alpha()} {}

GrpcServer::~GrpcServer() { Stop(absl::ZeroDuration()); }

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const GrpcOptions& options,
                                                              serving::ServerState& state) {
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
  std::unique_ptr<GrpcServer> self(new GrpcServer(state, options.admin));
  grpc::ServerBuilder builder;
  SetTransportOptions(builder, state.live_calls.limits().calls);
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, options.accepts_compressed);
  }
  self->credentials_ = MakeCredentials(options.tls);
  const std::shared_ptr<Acceptor> acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, self->credentials_);
  for (const auto& service : self->services_) builder.RegisterService(service.get());
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) return absl::InternalError("gRPC did not start");
  ASSIGN_OR_RETURN(self->listener_,
                   Listener::Start(options.address, options.connections, [acceptor](int socket) {
                     Acceptor::NewConnectionParameters connection = {.fd = socket};
                     acceptor->HandleNewConnection(&connection);
                   }));
  self->address_ = self->listener_->address();
  return self;
}

void GrpcServer::Stop(absl::Duration grace, Closing closing) {
  if (server_ == nullptr) return;
  const absl::Time deadline = absl::Now() + grace;
  state_.health.Advance(serving::Health::Phase::kClosing);
  if (admin_ != nullptr) admin_->Abandon();

  // Shutdown sends GOAWAY, and then waits even for calls that never end, such as a watch on health.
  std::future<void> shut_down;
  const auto close_port = [&] {
    listener_.reset();
    shut_down = std::async(std::launch::async, [this] { server_->Shutdown(); });
  };
  if (closing == Closing::kFirst) {
    close_port();
    // The engines still take the requests that were on their way.
    state_.live_calls.AwaitNone(deadline);
  }
  state_.models.Drain(deadline);
  state_.live_calls.AwaitNone(deadline);
  state_.dispatcher.Abandon();
  if (closing == Closing::kLast) close_port();

  constexpr std::chrono::milliseconds kTimeToSendLastBytes(500);
  if (shut_down.wait_for(kTimeToSendLastBytes) == std::future_status::timeout) {
    grpc_server_cancel_all_calls(server_->c_server());
  }
  shut_down.wait();
  server_.reset();
}

std::shared_ptr<void> CaptureLibraryLogs(Log& log) {
  SetLibraryLog(&log);
  gpr_set_log_function([](gpr_log_func_args* entry) { LogForLibrary("grpc", entry->message); });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& message) {
        LogForLibrary("protobuf", message);
      });
  return {nullptr, [](void*) { SetLibraryLog(nullptr); }};
}

}  // namespace bitsift::api
