#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/api/dispatcher.h"
#include "server/api/listen_address.h"
#include "server/engine/served_model.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace bitsift {

// A port that serves bitsift.v1.Inference, gRPC's health service and reflection.
class GrpcServer {
 public:
  // `model` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const ListenAddress& address,
                                                           ServedModel& model);
  // Stops, with no grace.
  ~GrpcServer();

  // With the real port, where 0 was asked for.
  const ListenAddress& address() const { return address_; }

  // Turns health to NOT_SERVING and drains the model's engine: new requests get UNAVAILABLE, and so
  // do those that have not finished within `grace`. Then closes the port. One thread may call it.
  void Stop(absl::Duration grace);

 private:
  GrpcServer(ListenAddress address, ServedModel& model);

  ListenAddress address_;
  ServedModel& model_;
  Dispatcher dispatcher_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;  // null once stopped
};

}  // namespace bitsift
