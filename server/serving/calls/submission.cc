#include "server/serving/calls/submission.h"

#include <algorithm>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "server/serving/calls/limits.h"

namespace bitsift {
namespace {

// A client would retry the engine's "the queue is full" for ever.
absl::Status CheckCanEverFit(size_t replies, int capacity) {
  const int most = std::min(kMaxChoices, capacity);
  if (std::cmp_less_equal(replies, most)) return absl::OkStatus();
  return WithReason(Invalid("the prompts times n must be at most %d, but are %d%s", most, replies,
                            most < kMaxChoices ? " (see --max-batch and --max-queue)" : ""),
                    reason::kTooManyChoices, "n");
}

}  // namespace

size_t Submission::Cost(size_t bytes) const {
  const Chat* chat = inputs.empty() ? nullptr : std::get_if<Chat>(&inputs.front());
  const bool may_compile = !std::holds_alternative<std::monostate>(settings.format) ||
                           (chat != nullptr && !chat->tools.empty());
  return std::clamp(bytes * choices, may_compile ? kMaxFormatBytes : 0, kMaxMessageBytes);
}

absl::StatusOr<std::vector<Reply>> Submit(Engine& engine, const Caller& caller,
                                          Submission submission) {
  RETURN_IF_ERROR(CheckCanEverFit(submission.replies(), engine.capacity()));
  Request& request = submission.settings;
  request.tenant = caller.TenantFor(submission.cache_salt);
  std::vector<Reply> replies;
  for (Request::Input& input : submission.inputs) {
    request.input = std::move(input);
    ASSIGN_OR_RETURN(std::vector<Reply> choices, engine.SubmitChoices(request, submission.choices));
    for (Reply& reply : choices) replies.push_back(std::move(reply));
  }
  return replies;
}

}  // namespace bitsift
