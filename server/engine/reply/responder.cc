#include "server/engine/reply/responder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "base/refusal.h"
#include "base/status.h"

namespace bitsift::engine {
namespace {

// An index of kEndings.
size_t EndingOf(const Output& last) {
  if (last.status.ok()) return static_cast<size_t>(last.finish_reason);
  const bool is_unwanted = absl::IsCancelled(last.status) || absl::IsDeadlineExceeded(last.status);
  return kEndings.size() - (is_unwanted ? 2 : 1);
}

}  // namespace

absl::StatusOr<Responder> Responder::Create(const Request& request,
                                            const TokenizedRequest& tokenized,
                                            const Options& options) {
  const text::ModelText* text = options.text;
  Responder responder;
  responder.options_ = options;
  responder.account_ = tokenized.account;
  responder.scoring_ = tokenized.task == Task::kScore;
  responder.logprobs_ = tokenized.steering.wants_logprob || request.task == Task::kScore;
  responder.unsent_.usage.prompt_tokens = std::ssize(tokenized.prompt);
  responder.alternatives_ = tokenized.alternatives;
  if (responder.scoring_ || tokenized.scores_prompt)
    responder.prompt_scores_due_ = std::ssize(tokenized.prompt) - 1;
  if (request.task == Task::kScore) {
    responder.unsent_.token_ids = tokenized.prompt;
  } else if (request.echo) {
    if (responder.scoring_) responder.unsent_.finish_reason = FinishReason::kLength;
    responder.unsent_.prompt = ScoredTokens{.token_ids = tokenized.prompt};
    if (tokenized.steering.wants_logprob && text != nullptr) {
      const auto* prompt = std::get_if<std::string>(&request.input);
      responder.unsent_.prompt->token_texts =
          prompt != nullptr ? text->tokenizer().Align(*prompt, tokenized.prompt)
                            : text->tokenizer().DecodeEach(tokenized.prompt);
    }
  }
  if (!responder.scoring_) {
    ASSIGN_OR_RETURN(responder.composer_,
                     Composer::Create(request, tokenized, text, *options.guides));
  }
  return responder;
}

std::unique_ptr<Responder> Responder::Clone() const {
  DCHECK(!last_token_ && uncounted_tokens_ == 0);
  auto clone = std::make_unique<Responder>(Responder(*this));
  clone->channel_ = std::make_shared<ReplyChannel>();
  if (composer_) clone->composer_ = composer_->StartAnother();
  return clone;
}

absl::Status Responder::CheckWanted() const {
  if (channel_->cancelled()) return absl::CancelledError("the request was cancelled");
  if (composer_) RETURN_IF_ERROR(composer_->constraints().status());
  if (channel_->unread_bytes() <= options_.max_unread_bytes) return absl::OkStatus();
  const std::string message = absl::StrFormat(
      "the reply is read too slowly: over %d KiB of it were waiting (see --max-unread-kb)",
      options_.max_unread_bytes >> 10);
  return WithReason(absl::ResourceExhaustedError(message), reason::kSlowReader);
}

std::optional<model::TokenFilter> Responder::NextFilter() const {
  return composer_->constraints().NextFilter();
}

std::unique_ptr<Lookahead> Responder::LookAhead() const {
  return composer_->constraints().LookAhead();
}

void Responder::OnAlternatives(const model::Alternatives& alternatives) {
  std::vector<TokenLogprob>& best = Scores().alternatives.emplace_back(alternatives_);
  std::ranges::partial_sort_copy(alternatives, best, [](TokenLogprob one, TokenLogprob other) {
    return std::pair(-one.logprob, one.token) < std::pair(-other.logprob, other.token);
  });
  std::erase_if(best, [](TokenLogprob one) { return std::isinf(one.logprob); });
}

bool Responder::OnToken(const SampleResult& sample) {
  if (logprobs_) Scores().logprobs.push_back(sample.logprob);
  if (prompt_scores_due_ > 0) {
    --prompt_scores_due_;
    return true;
  }
  unsent_.token_ids.push_back(sample.token);
  ++uncounted_tokens_;
  return composer_->Push(sample.token, unsent_);
}

void Responder::OnEnd(const absl::Status& status, const Usage& usage) {
  unsent_.finished = true;
  unsent_.status = status;
  unsent_.usage = usage;
  if (composer_) composer_->Finish(unsent_);
}

void Responder::Count(absl::Time now, ReplyStats& stats) {
  const auto since = [now](absl::Time start) { return absl::ToDoubleSeconds(now - start); };
  if (admitted_ && !std::exchange(counted_admission_, true))
    stats.queued.Add(since(options_.arrival));
  if (uncounted_tokens_ > 0) {
    stats.completion_tokens += uncounted_tokens_;
    if (!last_token_) stats.first_token.Add(since(options_.arrival));
    // The tokens of a verifying step share its time.
    const int later = std::exchange(uncounted_tokens_, 0) - (last_token_ ? 0 : 1);
    if (later > 0) stats.between_tokens.Add(since(last_token_.value_or(now)), later);
    last_token_ = now;
  }
  if (!finished()) return;
  stats.prompt_tokens += unsent_.usage.prompt_tokens;
  stats.cached_tokens += unsent_.usage.cached_tokens;
  stats.draft_tokens += unsent_.usage.draft_tokens;
  stats.accepted_draft_tokens += unsent_.usage.accepted_draft_tokens;
  ++stats.endings[EndingOf(unsent_)];
  if (!unsent_.status.ok()) return;
  stats.whole_request.Add(since(options_.arrival));
  stats.prompt_lengths.Add(unsent_.usage.prompt_tokens);
  if (!scoring_) stats.reply_lengths.Add(unsent_.usage.completion_tokens);
}

void Responder::Send(absl::Time now) {
  // With log-probabilities, tokens wait for their text, so that each part's add up to that part.
  const bool waits = logprobs_ && composer_ && composer_->has_text() &&
                     unsent_.token_texts.size() < unsent_.token_ids.size();
  const bool due = !scoring_ && !unsent_.token_ids.empty() && !waits && now >= next_send_;
  if (!due && !finished()) return;
  channel_->Send(unsent_);
  next_send_ = now + options_.send_interval;
}

}  // namespace bitsift::engine
