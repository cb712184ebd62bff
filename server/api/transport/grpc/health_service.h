#pragma once

#include <memory>

#include "server/serving/health.h"

namespace grpc {
class Service;
}

namespace bitsift::api {

// grpc.health.v1.Health, which needs no key. gRPC's own cannot read a compressed request once the
// library has been told to inflate none. It is the one watcher of `health`, which must outlive it.
std::unique_ptr<grpc::Service> MakeHealthService(serving::Health& health);

}  // namespace bitsift::api
