// gRPC 1.51 would inflate a request whole before it checks its size, and before we check its key,
// so the server takes requests as they came.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstddef>

#include "absl/status/status.h"

namespace bitsift::api {

bool IsCompressed(const grpc::ByteBuffer& message);

// Inflates a message in place, if it is compressed. One that would have more than `max_bytes` fails
// with RESOURCE_EXHAUSTED, as gRPC's own limit does, and takes no memory.
absl::Status Inflate(grpc::ByteBuffer& message, size_t max_bytes);

}  // namespace bitsift::api
