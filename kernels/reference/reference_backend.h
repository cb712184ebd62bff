#pragma once

#include <memory>

#include "kernels/backend.h"

namespace bitsift {

// The operations in plain scalar code, on one thread: the oracle for the other back ends. Every
// value that it stores is a float32, the KV cache's too, whatever type is asked for.
std::unique_ptr<Backend> CreateReferenceBackend();

}  // namespace bitsift
