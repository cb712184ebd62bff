#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/replaceable.h"
#include "server/api/transport/listener.h"
#include "server/api/transport/tls.h"
#include "server/serving/models/model_admin.h"
#include "server/serving/server_state.h"

namespace grpc {
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace bitsift::api {

struct GrpcOptions {
  ListenAddress address;
  // Each may be null, and must outlive the server.
  const Replaceable<Tls>* tls = nullptr;
  ConnectionLimit* connections = nullptr;
  serving::ModelAdmin* admin = nullptr;
  bool accepts_compressed = true;
};

// A port that serves bitsift.v1.Inference and Admin, KServe's protocol, gRPC's health service and
// reflection.
class GrpcServer {
 public:
  // `state` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const GrpcOptions& options,
                                                           serving::ServerState& state);
  // Stops, with no grace.
  ~GrpcServer();

  // With the real port, where 0 was asked for.
  const ListenAddress& address() const { return address_; }

  enum class Closing {
    kLast,   // New requests get UNAVAILABLE, and health can be asked until the end.
    kFirst,  // Clients are told to go away, so that they take new requests to another replica.
  };

  // Turns readiness off, drains the models and closes the port. Requests that have not finished
  // within `grace` get UNAVAILABLE. One thread may call it.
  void Stop(absl::Duration grace, Closing closing = Closing::kLast);

 private:
  GrpcServer(serving::ServerState& state, serving::ModelAdmin* admin);

  serving::ServerState& state_;
  serving::ModelAdmin* const admin_;
  ListenAddress address_;
  std::vector<std::shared_ptr<grpc::Service>> services_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Server> server_;  // null once stopped
  std::unique_ptr<Listener> listener_;
};

// Sends what gRPC and Protobuf would print to `log`, for as long as the result lives.
[[nodiscard]] std::shared_ptr<void> CaptureLibraryLogs(Log& log);

}  // namespace bitsift::api
