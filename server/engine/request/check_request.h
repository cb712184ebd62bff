#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/request/request.h"
#include "server/engine/request/tokenized_request.h"
#include "server/model/run/step.h"

namespace bitsift::text {
class ModelText;
}  // namespace bitsift::text

namespace bitsift::engine {

// Text with more bytes than this for each token of the context is refused before it is tokenized.
// Prose has about four.
inline constexpr size_t kMaxBytesPerToken = 64;

// INVALID_ARGUMENT, in the words by which LangChain and LiteLLM know a full context.
absl::Status PromptTooLong(const std::string& detail);

// Checks every field, tokenizes the input, and fills the gaps from the model's defaults. Nothing
// after this checks a request again. `text` may be null. Several `choices` are sampled by default,
// since greedy ones would all be the same.
absl::StatusOr<TokenizedRequest> CheckRequest(const Request& request,
                                              const model::StepLimits& limits,
                                              const text::ModelText* text, int choices = 1);

}  // namespace bitsift::engine
