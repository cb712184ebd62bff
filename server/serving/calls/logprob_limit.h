// The bound on the log-probabilities that one call holds unsent.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "server/engine/request/request.h"

namespace bitsift::serving {

// With the alternatives, and with those of the prompt.
size_t CountLogprobs(const engine::Output& output);

absl::Status TooManyLogprobs();

// Settles before any work that a call will keep within kMaxHeldLogprobs. Replies with no
// `max_tokens` of their own are shortened to fit, as they are for the context. A stream's reader
// can still fall too far behind. `inputs` are what `request` was checked as.
absl::Status FitLogprobs(const engine::Request& request, int choices, bool stream,
                         std::span<engine::TokenizedRequest> inputs);

}  // namespace bitsift::serving
