#include "server/engine/reply/responder.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "base/check.h"
#include "base/refusal.h"
#include "base/status.h"

namespace bitsift::engine {

static_assert(Request::kMaxStopStrings * Request::kMaxStopStringBytes <=
              text::TextStream::kMaxStopBytes);

absl::StatusOr<Responder> Responder::Create(const Request& request,
                                            const TokenizedRequest& tokenized,
                                            const Options& options) {
  const text::ModelText* text = options.text;
  Responder responder;
  responder.options_ = options;
  responder.scoring_ = tokenized.task == Task::kScore;
  responder.logprobs_ = tokenized.steering.wants_logprob || request.task == Task::kScore;
  responder.unsent_.usage.prompt_tokens = std::ssize(tokenized.prompt);
  responder.alternatives_ = tokenized.alternatives;
  if (responder.scoring_ || tokenized.scores_prompt)
    responder.prompt_scores_due_ = std::ssize(tokenized.prompt) - 1;
  if (request.task == Task::kScore) {
    responder.unsent_.token_ids = tokenized.prompt;
    responder.stopped_ = true;
  } else if (request.echo) {
    responder.unsent_.prompt = ScoredTokens{.token_ids = tokenized.prompt};
    if (tokenized.steering.wants_logprob && text != nullptr) {
      const auto* prompt = std::get_if<std::string>(&request.input);
      responder.unsent_.prompt->token_texts =
          prompt != nullptr ? text->tokenizer().Align(*prompt, tokenized.prompt)
                            : text->tokenizer().DecodeEach(tokenized.prompt);
    }
  }
  if (!responder.scoring_) RETURN_IF_ERROR(responder.FollowRules(request, tokenized));
  return responder;
}

std::unique_ptr<Responder> Responder::Clone() const {
  DCHECK(!last_token_ && uncounted_tokens_ == 0);
  auto clone = std::make_unique<Responder>(Responder(*this));
  clone->channel_ = std::make_shared<ReplyChannel>();
  if (guide_) clone->guide_ = guide_->StartAnother();
  return clone;
}

absl::Status Responder::FollowRules(const Request& request, const TokenizedRequest& tokenized) {
  const text::ModelText* text = options_.text;
  std::span<const text::Tool> tools;
  if (const text::Chat* chat = std::get_if<text::Chat>(&request.input)) tools = chat->tools;
  const text::ToolNotation* notation = text != nullptr ? text->tool_notation() : nullptr;
  ASSIGN_OR_RETURN(const text::ReplyRules rules,
                   text::ReplyRules::Create(request.format, tools, request.tool_choice, notation));
  if (rules.finds_calls()) {
    std::vector<std::string> names;
    for (const text::Tool& tool : tools) names.push_back(tool.name);
    calls_.emplace(*notation, std::move(names), request.tool_choice.one_call);
  }
  if (text != nullptr) RETURN_IF_ERROR(StartText(request, tokenized, rules.needs_grammar()));
  if (!rules.needs_grammar()) return absl::OkStatus();
  if (text == nullptr || text->defaults().eos_ids.empty()) {
    return absl::FailedPreconditionError(
        "a format needs a model that has a tokenizer and an end-of-text token");
  }
  for (const auto& [is_set, name] : {std::pair(request.ignore_eos, "ignore_eos"),
                                     {!request.stop.empty(), "stop"},
                                     {!request.allowed_token_ids.empty(), "allowed_token_ids"}}) {
    if (is_set)
      return Invalid("a format, or a strict, required or named tool, cannot go with %s", name);
  }
  ASSIGN_OR_RETURN(guide_, options_.guides->Start(rules, request.tenant, stream_->drops_space()));
  return absl::OkStatus();
}

absl::Status Responder::StartText(const Request& request, const TokenizedRequest& tokenized,
                                  bool has_grammar) {
  const text::ModelText& text = *options_.text;
  if (!request.ignore_eos) eos_ids_ = text.defaults().eos_ids;
  shows_eos_ = request.include_stop && !has_grammar;
  text::TextStreamOptions streaming = {.stop = request.stop,
                                       .include_stop = request.include_stop,
                                       .skip_special_tokens = request.skip_special_tokens,
                                       .exact = has_grammar,
                                       .token_texts = logprobs_};
  // A chat's reply is a text of its own, whatever the template ends with.
  if (!std::holds_alternative<text::Chat>(request.input)) streaming.prompt = tokenized.prompt;
  if (request.stop.empty() && !request.ignore_eos && !has_grammar) {
    streaming.stop = text.defaults().stop;
  }
  if (has_grammar || calls_) streaming.shown = text.tool_tags();
  ASSIGN_OR_RETURN(stream_, text::TextStream::Create(text.tokenizer(), streaming));
  return absl::OkStatus();
}

absl::Status Responder::CheckWanted() const {
  if (channel_->cancelled()) return absl::CancelledError("the request was cancelled");
  if (guide_) RETURN_IF_ERROR(guide_->status());
  if (channel_->unread_bytes() <= options_.max_unread_bytes) return absl::OkStatus();
  const std::string message = absl::StrFormat(
      "the reply is read too slowly: over %d KiB of it were waiting (see --max-unread-kb)",
      options_.max_unread_bytes >> 10);
  return WithReason(absl::ResourceExhaustedError(message), reason::kSlowReader);
}

std::optional<model::TokenFilter> Responder::NextFilter() const {
  const text::grammar::TokenMask* mask = guide_->mask();
  if (mask == nullptr) return std::nullopt;
  if (mask->listed.empty()) return model::TokenFilter{.mask = mask->bits};
  return model::TokenFilter{.listed = mask->listed};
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
  stopped_ = std::ranges::binary_search(eos_ids_, sample.token);
  // Even an end-of-text token that is not shown may complete a stop string.
  if (stream_) {
    Append(stopped_ && !shows_eos_ ? stream_->PushSkipped(sample.token)
                                   : stream_->Push(sample.token));
  }
  if (guide_ && !stopped_) guide_->Accept(sample.token);
  return !stopped_;
}

void Responder::OnEnd(const absl::Status& status, const Usage& usage) {
  // After an error, what is held back may yet be half a character, or the start of a stop string.
  if (stream_) Append(status.ok() ? stream_->Flush() : stream_->Abandon());
  if (calls_ && status.ok()) calls_->Flush(unsent_.text, unsent_.tool_calls);
  SettleTokenTexts();
  unsent_.finished = true;
  unsent_.status = status;
  unsent_.finish_reason = stopped_ ? FinishReason::kStop : FinishReason::kLength;
  if (stopped_ && calls_ && calls_->count() > 0) unsent_.finish_reason = FinishReason::kToolCalls;
  unsent_.usage = usage;
}

void Responder::Count(absl::Time now, ReplyStats& stats) {
  if (uncounted_tokens_ > 0) {
    stats.completion_tokens += std::exchange(uncounted_tokens_, 0);
    (last_token_ ? stats.between_tokens : stats.first_token)
        .Add(now - last_token_.value_or(options_.arrival));
    last_token_ = now;
  }
  if (!finished()) return;
  stats.prompt_tokens += unsent_.usage.prompt_tokens;
  stats.cached_tokens += unsent_.usage.cached_tokens;
  if (unsent_.status.ok()) stats.whole_request.Add(now - options_.arrival);
}

void Responder::Send(absl::Time now) {
  // With log-probabilities, tokens wait for their text, so that each part's add up to that part.
  const bool waits = logprobs_ && stream_ && unsent_.token_texts.size() < unsent_.token_ids.size();
  const bool due = !scoring_ && !unsent_.token_ids.empty() && !waits && now >= next_send_;
  if (!due && !finished()) return;
  channel_->Send(unsent_);
  next_send_ = now + options_.send_interval;
}

void Responder::Append(text::TextStream::Chunk chunk) {
  if (calls_) {
    calls_->Push(chunk.text, unsent_.text, unsent_.tool_calls);
  } else {
    unsent_.text += chunk.text;
  }
  stopped_ = stopped_ || chunk.stopped || (calls_ && calls_->over());
  std::ranges::move(chunk.token_texts, std::back_inserter(unsettled_texts_));
  if (!calls_ || !calls_->undecided()) SettleTokenTexts();
}

void Responder::SettleTokenTexts() {
  for (text::TokenText& share : unsettled_texts_) {
    if (calls_) calls_->KeepText(share);
    unsent_.token_texts.push_back(std::move(share));
  }
  unsettled_texts_.clear();
}

}  // namespace bitsift::engine
