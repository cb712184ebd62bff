#pragma once

#include <memory>

#include "server/api/dispatcher.h"
#include "server/engine/served_model.h"

namespace grpc {
class Service;
}

namespace bitsift {

// bitsift.v1.Inference on gRPC's callback API. Both arguments must outlive all its calls.
std::unique_ptr<grpc::Service> MakeInferenceService(ServedModel& model, Dispatcher& dispatcher);

}  // namespace bitsift
