// What a repository's listing tells of weights that have not been downloaded.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace bitsift::hub {

// Fails if `model` is a Hugging Face name whose only weights are pickles. A hub that gives no
// listing at the first try passes.
absl::Status CheckListedWeights(std::string_view model);

}  // namespace bitsift::hub
