// Families that people serve, and that need something that no block of a model has.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace bitsift::checkpoint {

// UNIMPLEMENTED, with what the family needs, if `name` is the "model_type" or the GGUF architecture
// of such a family.
absl::Status RefuseMissingFamily(std::string_view name);

}  // namespace bitsift::checkpoint
