#pragma once

#include <memory>

#include "server/serving/server_state.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace bitsift::api::kserve {

// inference.GRPCInferenceService. `server` must outlive it.
std::unique_ptr<grpc::Service> MakeService(serving::ServerState& server);

}  // namespace bitsift::api::kserve
