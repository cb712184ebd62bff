#pragma once

#include "server/api/transport/grpc/grpc_call.h"

namespace bitsift::api::kserve {

using StreamReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Serves one call of ModelStreamInfer. The reactor frees itself.
StreamReactor* StartStream(serving::ServerState& server, grpc::CallbackServerContext& context);

}  // namespace bitsift::api::kserve
