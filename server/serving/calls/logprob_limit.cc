#include "server/serving/calls/logprob_limit.h"

#include <algorithm>

#include "base/refusal.h"
#include "base/status.h"
#include "server/serving/calls/limits.h"

namespace bitsift::serving {

size_t CountLogprobs(const engine::Output& output) {
  const auto count = [](const engine::ScoredTokens& tokens) {
    return tokens.logprobs.size() *
           (tokens.alternatives.empty() ? 1 : 1 + tokens.alternatives[0].size());
  };
  return count(output) + (output.prompt ? count(*output.prompt) : 0);
}

absl::Status TooManyLogprobs() {
  return WithReason(
      Invalid("at most %d log-probabilities may wait to be sent: ask for fewer, or stream them",
              kMaxHeldLogprobs),
      reason::kInvalidValue, "logprobs");
}

absl::Status FitLogprobs(const engine::Request& request, int choices, bool stream,
                         std::span<engine::TokenizedRequest> inputs) {
  // A score has one float a token, so the context bounds it.
  if (inputs.empty() || request.task == engine::Task::kScore || !inputs[0].steering.wants_logprob)
    return absl::OkStatus();
  const int64_t per_token = 1 + request.alternatives;
  int64_t prompt_tokens = 0;
  int64_t longest_prompt = 0;
  int64_t reply_tokens = 0;
  for (const engine::TokenizedRequest& input : inputs) {
    const int64_t scored = input.scores_prompt ? std::ssize(input.prompt) - 1 : 0;
    prompt_tokens += scored;
    longest_prompt = std::max(longest_prompt, scored);
    reply_tokens += input.max_tokens;
  }
  constexpr int64_t kMost = kMaxHeldLogprobs;
  if (stream) return longest_prompt * per_token <= kMost ? absl::OkStatus() : TooManyLogprobs();

  const int64_t wanted = (prompt_tokens + reply_tokens) * per_token * choices;
  if (wanted <= kMost) return absl::OkStatus();
  const int64_t room = (kMost / (per_token * choices) - prompt_tokens) / std::ssize(inputs);
  if (request.max_tokens || room < std::max<int64_t>(request.min_tokens, 1)) {
    return WithReason(
        Invalid("at most %d log-probabilities may wait to be sent, and this request could have %d: "
                "ask for fewer, lower max_tokens, or stream them",
                kMost, wanted),
        reason::kInvalidValue, "logprobs");
  }
  for (engine::TokenizedRequest& input : inputs)
    input.max_tokens = static_cast<int>(std::min<int64_t>(input.max_tokens, room));
  return absl::OkStatus();
}

}  // namespace bitsift::serving
