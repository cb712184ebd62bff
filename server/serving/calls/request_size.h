#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "server/serving/models/model_registry.h"

namespace bitsift {

// The largest request to the engine, or with a chat, that could hold an input that fits the longest
// context. Parsed, a message of many tiny fields takes over twenty times its size.
size_t MaxRequestBytes(const ModelRegistry& models);
absl::Status CheckRequestSize(const ModelRegistry& models, size_t bytes);

}  // namespace bitsift
