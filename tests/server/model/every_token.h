// Whole models against their right scores, with a bound on every token of a prompt and of many
// decode steps. A mean or a median would hide a wrong step.
#pragma once

#include <cmath>
#include <functional>

#include "tests/server/model/fixtures.h"

namespace bitsift::model {

// How far log-probabilities may lie from the right ones.
struct Tolerance {
  double each = 0;
  double mean = INFINITY;
};
// It multiplies in 16 bits, and bf16 keeps only 8.
inline constexpr Tolerance kGpuTolerance = {.each = 0.06, .mean = 0.02};
// It rounds the inputs of quantized weights to int8, and seeded weights magnify that at a few
// tokens.
inline constexpr Tolerance kCpuTolerance = {.each = 0.4, .mean = 0.04};

// They fill two pages.
inline constexpr int kDecodeSteps = 32;

struct Trial {
  std::filesystem::path model;
  // The last kDecodeSteps are scored by a step each, and those before them as a prompt. Without
  // log-probabilities, the right ones are those of the reference back end.
  Expected expected;
  std::string device;
  Tolerance tolerance;
  WeightOptions weights;
  KvType kv_type = KvType::kF16;       // on the device
  bool plants_wrong_position = false;  // decode steps take the next position's row of RoPE
  Speculation speculation = Speculation::kOff;
  // If set, it gives the scores in place of the prompt and the decode steps.
  std::function<std::vector<float>(Model&, const std::vector<int32_t>& tokens)> score;
};

// Rounding can break a router's near tie the other way, and another expert gives quite other
// scores. So where the device's choice differs from the reference's, the experts' logits must lie
// within the tolerance of each other, and the token then goes on with the reference's choice.
testing::AssertionResult ScoresEveryToken(const Trial& trial);

// On the CPU, decode steps must also give the very bits that one prompt does.
testing::AssertionResult DecodesAsItScoresAPrompt(const std::filesystem::path& model,
                                                  const std::vector<int32_t>& tokens);

// The first tokens of a text, and their scores.
Expected Shortened(Expected expected, int tokens);

}  // namespace bitsift::model
