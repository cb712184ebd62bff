// What the sampling operation takes and gives for each row of logits.
#pragma once

#include <cstdint>

namespace bitsift {

// Applied in the order of the fields. Each filter sees the distribution that the one before it
// left, keeps the best token always, and keeps or drops equal logits together.
struct SamplingSettings {
  // For tokens in the prompt or the reply: divides a positive logit, multiplies a negative one.
  float repetition_penalty = 1;
  // Subtracted from the logit of a token in the reply: once, and once for each occurrence.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // 0 takes the best token, the lowest id among equals. Any positive float is safe.
  float temperature = 1;
  // 0 keeps all.
  int32_t top_k = 0;
  // Keeps the fewest best tokens that have this much of the probability.
  float top_p = 1;
  // Drops tokens less than this many times as probable as the best.
  float min_p = 0;
  // The draw is RandomUnit(seed, position of the row's token). It picks, in the order of ids, the
  // first token at which the kept probabilities add up to more than the draw.
  uint64_t seed = 0;
};

inline constexpr int32_t kNoToken = -1;

struct SampleRequest {
  SamplingSettings settings;
  int32_t prompt_tokens = 0;        // where the reply starts, for the penalties
  int32_t forced_token = kNoToken;  // if set, it is the result, and the settings are unused
  bool want_logprob = false;
  // Added to the position for the draw. An MTP head's positions lag those of the model whose draws
  // it shares.
  int16_t draw_offset = 0;
};

struct SampleResult {
  // kNoToken if a logit was NaN or plus infinity, or none was finite. A token whose logit is minus
  // infinity is never drawn.
  int32_t token = kNoToken;
  // Under the model's own distribution, before any setting. 0 unless it was asked for.
  float logprob = 0;
};

struct LogitBias {
  int32_t token = 0;
  float bias = 0;
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

}  // namespace bitsift
