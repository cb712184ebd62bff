// What every API asks of an engine, and what it gets back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/sampling.h"
#include "server/engine/request/tokenized_request.h"
#include "server/sampling/settings.h"
#include "server/text/chat/chat.h"
#include "server/text/common/output_format.h"
#include "server/text/common/token_text.h"

namespace bitsift::text {
class Tokenizer;
}  // namespace bitsift::text

namespace bitsift::engine {

struct SamplingOptions {
  sampling::SettingValues values;  // The model's generation defaults fill the gaps.
  std::optional<uint64_t> seed;    // random if unset
  // llama.cpp's repeat_last_n. It must be 0, which turns penalties off, or cover all the tokens.
  std::optional<int64_t> penalty_window;
};

struct Request {
  // Text, token ids, or a chat for the model's own template.
  using Input = std::variant<std::string, std::vector<int32_t>, text::Chat>;

  static constexpr size_t kMaxStopStrings = 64;
  static constexpr size_t kMaxStopStringBytes = 1024;
  static constexpr size_t kMaxStopTokens = 1024;

  Input input;
  Task task = Task::kGenerate;
  // At least 1. The reply also ends when it and the prompt fill the context. The model's generation
  // defaults stand in for this and for `stop`.
  std::optional<int64_t> max_tokens;
  int64_t most_by_default = INT64_MAX;  // an API's own bound, where max_tokens is unset
  SamplingOptions sampling;
  std::vector<std::string> stop;
  // Whether the text keeps the stop string that ended it: vLLM's include_stop_str_in_output.
  bool include_stop = false;
  // Whether the text leaves out special tokens.
  bool skip_special_tokens = true;
  bool logprobs = false;
  bool ignore_eos = false;
  absl::Time deadline = absl::InfiniteFuture();
  // The width of the model's codes, or 4 to read only the upper plane of int4+4.
  std::optional<int64_t> weight_bits;
  // If not empty, the only tokens that the reply may have, in any order.
  std::vector<int32_t> allowed_token_ids;
  Tenant tenant = {};
  Account account = 0;
  // Orders the requests of one account, the lowest first. It fits in 32 bits.
  int64_t priority = 0;
  std::optional<absl::Time> arrival;  // from which latencies count; by default, when it is queued
  // If false, the request neither reads the prefix cache nor adds to it.
  bool uses_prefix_cache = true;
  // Added to the logits before anything else. Each is within kMaxPenalty of 0.
  std::vector<LogitBias> logit_bias;
  // How many of the likeliest tokens to give beside each log-probability. It implies `logprobs`.
  int64_t alternatives = 0;
  // Whether the reply has Output::prompt. `max_tokens` may then be 0.
  bool echo = false;
  text::OutputFormat format;
  text::ToolChoice tool_choice;
  // The most tokens of reasoning, after which the model is made to end it.
  std::optional<int64_t> thinking_budget;
  // Nothing but `max_tokens` or a finished format ends the reply before it has this many tokens.
  int64_t min_tokens = 0;
  // Tokens that end the reply as an end-of-text token does, even with `ignore_eos`.
  std::vector<int32_t> stop_token_ids;
};

enum class FinishReason {
  kStop,       // an end-of-text token or a stop string; also the end of a score
  kLength,     // max_tokens, or the end of the context
  kToolCalls,  // as kStop, in a reply whose tool calls are all complete
};

struct ScoredTokens {
  // What `token` adds to the text at `position`, or would have added. It needs `token_texts`.
  std::string BytesAt(size_t position, int32_t token, const text::Tokenizer& tokenizer) const;

  std::vector<int32_t> token_ids;
  // If asked for, one for each token. The first of a prompt has none.
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> alternatives;  // the likeliest first
  // With log-probabilities and a tokenizer, one for each token. They add up to the text: a part's
  // to its `text`, and a prompt's to the request's, or to what its ids decode to.
  std::vector<text::TokenText> token_texts;
};

// A part of a reply. The parts add up to the whole, however they happen to be cut.
//
// The tokens that ended the reply are included, though they give no text. A score comes in one
// part, the last, which has all the input's tokens.
struct Output : ScoredTokens {
  // Moves the next part's contents in, and takes on its ending.
  void Append(Output& next);
  // Removes the contents, and keeps the capacity, so that the engine need not allocate for a token.
  void Clear();
  // What the contents take, apart from the prompt.
  size_t Bytes() const;

  // Within a part, the model wrote these three in this order.
  std::string reasoning;
  std::string text;  // whole UTF-8, with no part of a stop string, of reasoning or of a call
  std::vector<text::ToolCallPart> tool_calls;
  std::optional<ScoredTokens> prompt;  // in the first part, if asked for

  // The fields below count only in the last part, but for usage.prompt_tokens.
  bool finished = false;
  // CANCELLED, DEADLINE_EXCEEDED, UNAVAILABLE (shutdown, or a device error), RESOURCE_EXHAUSTED
  // (too much is unread), INTERNAL (logits that are not finite), or why a format cannot be kept
  // to. The part still holds what came before the error.
  absl::Status status;
  FinishReason finish_reason = FinishReason::kStop;
  std::string stop_string;  // the one that ended the reply, if one did
  // One sentence for each schema, of a format or tool that is not strict, that was enforced in
  // part.
  std::vector<std::string> warnings;
  Usage usage;
};

}  // namespace bitsift::engine
