#pragma once

#include <memory>

#include "server/serving/server_state.h"

namespace grpc {
class Service;
}

namespace bitsift::api {

// bitsift.v1.Inference on gRPC's callback API. `server` must outlive all its calls.
std::unique_ptr<grpc::Service> MakeInferenceService(serving::ServerState& server);

}  // namespace bitsift::api
