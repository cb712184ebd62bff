#include "server/engine/request/check_request.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <string_view>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "server/text/model_text.h"

namespace bitsift::engine {
namespace {

absl::Status NeedsTokenizer(std::string_view what) {
  return absl::FailedPreconditionError(
      absl::StrFormat("this model has no tokenizer, so it takes token ids and no %s", what));
}

template <typename Result>
Result OfField(std::string_view field, Result result) {
  return WithReason(std::move(result), reason::kInvalidValue, field);
}

absl::Status CheckTextSize(size_t bytes, int context) {
  const size_t most = kMaxBytesPerToken * context;
  if (bytes <= most) return absl::OkStatus();
  return PromptTooLong(absl::StrFormat(
      "it has %d bytes, but a context of %d tokens takes at most %d", bytes, context, most));
}

absl::Status CheckLength(size_t tokens, Task task, int context) {
  if (tokens == 0) return OfField("prompt", Invalid("the prompt is empty"));
  if (tokens > static_cast<size_t>(context)) {
    return PromptTooLong(
        absl::StrFormat("it has %d tokens, but the context holds %d", tokens, context));
  }
  if (tokens == static_cast<size_t>(context) && task == Task::kGenerate) {
    return PromptTooLong(
        absl::StrFormat("its %d tokens fill the context, and leave no room for a reply", tokens));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> Tokenize(const Request& request, int context,
                                              const text::ModelText* text) {
  if (const auto* ids = std::get_if<std::vector<int32_t>>(&request.input)) return *ids;

  if (const auto* prompt = std::get_if<std::string>(&request.input)) {
    // Decided here, as only some tokenizers would add a first token to it.
    if (prompt->empty()) return OfField("prompt", Invalid("the prompt is empty"));
    if (text == nullptr) return NeedsTokenizer("text");
    RETURN_IF_ERROR(CheckTextSize(prompt->size(), context));
    return text->tokenizer().Encode(*prompt);
  }

  const auto& chat = std::get<text::Chat>(request.input);
  if (text == nullptr) return NeedsTokenizer("chat");
  if (std::ssize(chat.messages) > context) {
    return PromptTooLong(
        absl::StrFormat("the chat has %d messages, but the context holds %d tokens",
                        chat.messages.size(), context));
  }
  RETURN_IF_ERROR(CheckTextSize(chat.Bytes(), context));
  absl::StatusOr<std::vector<int32_t>> ids = text->EncodeChat(chat);
  if (absl::IsInvalidArgument(ids.status())) return WithReason(ids.status(), reason::kInvalidChat);
  return ids;
}

absl::Status CheckIds(std::span<const int32_t> ids, std::string_view field, int vocabulary) {
  const auto bad =
      std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= vocabulary; });
  if (bad == ids.end()) return absl::OkStatus();
  return Invalid("token id %d, at index %d of %s, is out of range: expected 0 to %d", *bad,
                 bad - ids.begin(), field, vocabulary - 1);
}

absl::StatusOr<std::vector<int32_t>> ResolveAllowed(std::vector<int32_t> ids, int vocabulary) {
  if (ids.size() > model::kMaxAllowedTokens) {
    return Invalid("allowed_token_ids must have at most %d ids, but has %d",
                   model::kMaxAllowedTokens, ids.size());
  }
  RETURN_IF_ERROR(CheckIds(ids, "allowed_token_ids", vocabulary));
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

absl::StatusOr<std::vector<LogitBias>> ResolveBiases(std::vector<LogitBias> biases,
                                                     int vocabulary) {
  if (biases.size() > model::kMaxBiases) {
    return Invalid("logit_bias must have at most %d tokens, but has %d", model::kMaxBiases,
                   biases.size());
  }
  std::ranges::sort(biases, {}, &LogitBias::token);
  int32_t previous = kNoToken;
  for (const auto [token, bias] : biases) {
    if (token < 0 || token >= vocabulary) {
      return Invalid("logit_bias: token id %d is out of range: expected 0 to %d", token,
                     vocabulary - 1);
    }
    if (token == std::exchange(previous, token))
      return Invalid("logit_bias has token %d twice", token);
    if (!(std::abs(bias) <= sampling::kMaxPenalty)) {
      return Invalid("logit_bias must be from %g to %g, but is %g", -sampling::kMaxPenalty,
                     sampling::kMaxPenalty, bias);
    }
  }
  return biases;
}

absl::Status CheckStopStrings(std::span<const std::string> stop, const text::ModelText* text) {
  if (!stop.empty() && text == nullptr) return NeedsTokenizer("stop strings");
  if (stop.size() > Request::kMaxStopStrings) {
    return Invalid("stop must have at most %d strings, but has %d", Request::kMaxStopStrings,
                   stop.size());
  }
  for (size_t i = 0; i < stop.size(); ++i) {
    if (stop[i].empty() || stop[i].size() > Request::kMaxStopStringBytes) {
      return Invalid("stop[%d] must have 1 to %d bytes, but has %d", i,
                     Request::kMaxStopStringBytes, stop[i].size());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckEnding(const Request& request, int vocabulary, const text::ModelText* text) {
  RETURN_IF_ERROR(OfField("stop", CheckStopStrings(request.stop, text)));
  if (request.stop_token_ids.size() > Request::kMaxStopTokens) {
    return OfField("stop_token_ids",
                   Invalid("stop_token_ids must have at most %d ids, but has %d",
                           Request::kMaxStopTokens, request.stop_token_ids.size()));
  }
  RETURN_IF_ERROR(
      OfField("stop_token_ids", CheckIds(request.stop_token_ids, "stop_token_ids", vocabulary)));
  if (request.min_tokens < 0 || request.min_tokens > request.max_tokens.value_or(INT64_MAX)) {
    return OfField("min_tokens", Invalid("min_tokens must be from 0 to max_tokens, but is %d",
                                         request.min_tokens));
  }
  if (request.thinking_budget.value_or(0) < 0) {
    return OfField("thinking_token_budget",
                   Invalid("the budget of thinking tokens must not be negative, but is %d",
                           *request.thinking_budget));
  }
  return absl::OkStatus();
}

uint64_t RandomSeed() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

absl::StatusOr<SamplingSettings> ResolveSampling(const SamplingOptions& asked,
                                                 const text::GenerationDefaults& defaults,
                                                 int vocabulary, int choices) {
  sampling::SettingValues fallbacks = defaults.settings;
  std::optional<double>& temperature = fallbacks["temperature"];
  // A filter, a seed or a second choice would add nothing to a greedy reply.
  const bool asks_to_sample = asked.values.AsksToSample() || asked.seed || choices > 1;
  if (!defaults.sample && !asks_to_sample) temperature = 0;
  if (choices > 1 && temperature == 0) temperature = 1;

  SamplingSettings settings;
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    const std::optional<double>& given = asked.values[setting];
    const double value = given.value_or(fallbacks[setting].value_or(setting.Get({})));
    RETURN_IF_ERROR(setting.Check(value));
    setting.Set(settings, value);
  }
  if (settings.top_k >= vocabulary) settings.top_k = 0;
  settings.seed = asked.seed ? *asked.seed : RandomSeed();
  return settings;
}

absl::Status FollowPenaltyWindow(int64_t window, TokenizedRequest& tokenized) {
  SamplingSettings& settings = tokenized.steering.settings;
  bool has_penalty = false;
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    if (setting.effect != sampling::SettingInfo::Effect::kPenalizes) continue;
    const double off = setting.Get({});
    if (window == 0) setting.Set(settings, off);
    has_penalty = has_penalty || setting.Get(settings) != off;
  }
  if (!has_penalty || window == -1 || window >= std::ssize(tokenized.prompt) + tokenized.max_tokens)
    return absl::OkStatus();
  return OfField("repeat_last_n", Invalid("repeat_last_n must be -1 or 0, since penalties cover "
                                          "the whole prompt and reply, but is %d",
                                          window));
}

}  // namespace

absl::Status PromptTooLong(const std::string& detail) {
  return WithReason(Invalid("the prompt is too long: %s", detail), reason::kContextLengthExceeded);
}

absl::StatusOr<TokenizedRequest> CheckRequest(const Request& request,
                                              const model::StepLimits& limits,
                                              const text::ModelText* text, int choices) {
  if (request.alternatives < 0 || request.alternatives > model::kMaxAlternatives) {
    return OfField("top_logprobs", Invalid("top_logprobs must be from 0 to %d, but is %d",
                                           model::kMaxAlternatives, request.alternatives));
  }
  if (!std::in_range<int32_t>(request.priority)) {
    return OfField("priority", Invalid("priority must be from %d to %d, but is %d", INT32_MIN,
                                       INT32_MAX, request.priority));
  }
  TokenizedRequest tokenized{
      .task = request.echo && request.max_tokens == 0 ? Task::kScore : request.task,
      .steering = {.wants_logprob = request.logprobs || request.alternatives > 0,
                   .wants_alternatives = request.alternatives > 0},
      .deadline = request.deadline,
      .tenant = request.tenant,
      .account = request.account,
      .priority = static_cast<int32_t>(request.priority),
      .uses_prefix_cache = request.uses_prefix_cache,
      .alternatives = static_cast<int>(request.alternatives)};
  tokenized.scores_prompt = request.echo && tokenized.steering.wants_logprob;
  int64_t max_tokens = 0;
  // The cheap checks come before the tokenizer's work.
  ASSIGN_OR_RETURN(tokenized.precision,
                   OfField("weight_bits", PrecisionFor(request.weight_bits, limits.codec)));
  if (tokenized.task == Task::kGenerate) {
    ASSIGN_OR_RETURN(tokenized.steering.biases,
                     OfField("logit_bias", ResolveBiases(request.logit_bias, limits.vocabulary)));
    ASSIGN_OR_RETURN(
        tokenized.steering.allowed_tokens,
        OfField("allowed_token_ids", ResolveAllowed(request.allowed_token_ids, limits.vocabulary)));
    const text::GenerationDefaults none{.sample = true};
    const text::GenerationDefaults& defaults = text != nullptr ? text->defaults() : none;
    max_tokens = request.max_tokens.value_or(
        std::min<int64_t>(defaults.max_tokens.value_or(limits.context), request.most_by_default));
    if (max_tokens < 1) {
      return OfField("max_tokens", Invalid("max_tokens must be at least 1, but is %d", max_tokens));
    }
    RETURN_IF_ERROR(CheckEnding(request, limits.vocabulary, text));
    ASSIGN_OR_RETURN(tokenized.steering.settings,
                     ResolveSampling(request.sampling, defaults, limits.vocabulary, choices));
  }
  ASSIGN_OR_RETURN(tokenized.prompt, Tokenize(request, limits.context, text));
  RETURN_IF_ERROR(CheckLength(tokenized.prompt.size(), tokenized.task, limits.context));
  // A tokenizer's ids too: it may have more tokens than the model.
  RETURN_IF_ERROR(OfField("prompt", CheckIds(tokenized.prompt, "the prompt", limits.vocabulary)));
  tokenized.max_tokens =
      static_cast<int>(std::min(max_tokens, limits.context - std::ssize(tokenized.prompt)));
  RETURN_IF_ERROR(FollowPenaltyWindow(request.sampling.penalty_window.value_or(-1), tokenized));
  return tokenized;
}

}  // namespace bitsift::engine
