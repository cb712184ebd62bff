// The cases of sampling.

#include "tests/kernels/cases.h"
#include "tests/kernels/logits/logit_problems.h"

namespace bitsift {
namespace {

constexpr int kLlama3Vocabulary = 128256;
constexpr int kQwen3Vocabulary = 151936;
constexpr SamplingSettings kEverything{1.1F, 0.5F, 0.1F, 0.8F, 40, 0.9F, 0.02F};
// Its top-k keeps too many tokens for any shortcut.
constexpr SamplingSettings kWidest{1.1F, 0.5F, 0.1F, 1.5F, 3000, 0.9F, 1e-4F};

SampleCase Shaped(LogitShape shape, SampleCase spec, int history = 20) {
  spec.shape = shape;
  spec.history = history;
  return spec;
}

}  // namespace

std::vector<SampleCase> SampleCases() {
  using enum LogitShape;
  return {
      {"greedy", 5, 331, {.temperature = 0}},
      {"greedy_ties", 5, 2000, {.temperature = 0}, false, true},
      {"one_token", 2, 1, {}},
      {"plain", 16, 331, {}},
      {"hot", 8, 1000, {.temperature = 1.7F}},
      {"coldest", 4, 331, {.temperature = 1e-44F}},
      {"hottest", 4, 331, {.temperature = 3e38F}},
      {"top_k", 16, 1000, {.temperature = 2, .top_k = 5}},
      {"top_k_hot", 8, 331, {.temperature = 1e9F, .top_k = 2}},
      {"top_k_ties", 16, 1000, {.top_k = 3}, false, true},
      {"top_k_of_all", 4, 331, {.top_k = 1 << 30}},
      {"top_p", 16, 1000, {.temperature = 1.3F, .top_p = 0.6F}},
      {"top_p_ties", 16, 1000, {.top_p = 0.3F}, false, true},
      {"top_p_least", 4, 331, {.top_p = 1e-9F}},
      {"min_p", 16, 1000, {.min_p = 0.2F}},
      {"min_p_most", 4, 331, {.min_p = 1}},
      {"all_filters", 3, 50257, {.temperature = 0.8F, .top_k = 40, .top_p = 0.9F, .min_p = 0.02F}},
      {"repetition", 16, 50, {.repetition_penalty = 1.8F, .temperature = 0}},
      {"presence", 16, 50, {.presence_penalty = 1.5F, .temperature = 0}},
      {"frequency", 16, 50, {.frequency_penalty = -0.9F, .temperature = 0}},
      {"all_penalties", 16, 50, {1.3F, 0.5F, 0.4F, 0.9F, 10}},
      {"masked", 16, 1000, {1.3F, 0.5F, 0.4F, 0.9F, 400, 0.95F}, false, false, true},
      {"masked_hottest", 16, 331, {.temperature = 3e38F}, false, false, true},
      {"forced", 3, 50257, {.presence_penalty = 1}, true},
      Shaped(kBell, {"bell_top_p", 4, 6007, {.top_p = 0.95F}}),
      Shaped(kBell, {"bell_top_k", 4, 6007, {.temperature = 9, .top_k = 17}}),
      Shaped(kBell, {"bell_ties", 4, 6007, kWidest, false, true}),
      Shaped(kFlat, {"flat", 4, 6007, kWidest}),
      Shaped(kFlat, {"flat_coldest", 2, 6007, {.temperature = 1e-44F, .top_p = 0.5F}}),
      Shaped(kBell, {"fewer_than_top_k", 2, 6007, kWidest, false, false, true}),
      Shaped(kEqual, {"equal", 4, 6007, kEverything}),
      Shaped(kEqual, {"equal_greedy", 2, 6007, {.temperature = 0}}),
      Shaped(kBell, {"long_history", 3, 4500, {1.5F, 0.5F, -2, 0}}, 4200),
  };
}

std::vector<SampleCase> ModelSizedSampleCases() {
  using enum LogitShape;
  std::vector<SampleCase> cases;
  for (const auto& [model, vocabulary] :
       {std::pair{"llama3_", kLlama3Vocabulary}, {"qwen3_", kQwen3Vocabulary}}) {
    for (SampleCase spec : {
             Shaped(kBell, {"greedy", 1, 0, {.temperature = 0}}),
             Shaped(kBell, {"forced", 1, 0, {}, true}),
             Shaped(kBell, {"temperature", 1, 0, {.temperature = 0.8F}}),
             Shaped(kBell, {"min_p", 1, 0, {.min_p = 0.05F}}),
             Shaped(kBell, {"top_k", 1, 0, {.top_k = 40}}),
             Shaped(kBell, {"top_p", 1, 0, {.temperature = 0.6F, .top_p = 0.9F}}),
             Shaped(kBell, {"everything", 1, 0, kEverything}, 4096),
             Shaped(kBell, {"tied", 1, 0, kWidest, false, true}, 4096),
             Shaped(kFlat, {"flat", 1, 0, kWidest}, 4096),
             Shaped(kEqual, {"equal", 1, 0, kWidest}, 4096),
             Shaped(kBell, {"greedy_64", 64, 0, {.temperature = 0}}),
             Shaped(kBell, {"top_p_64", 64, 0, {.temperature = 0.6F, .top_p = 0.9F}}),
             Shaped(kBell, {"everything_64", 64, 0, kEverything}, 4096),
         }) {
      spec.name = model + spec.name;
      spec.vocabulary = vocabulary;
      cases.push_back(spec);
    }
  }
  return cases;
}

std::vector<SampleCase> ModelSizedShortlistCases() {
  using enum LogitShape;
  return {
      Shaped(kBell, {"llama3_20", 1, kLlama3Vocabulary, {.top_k = 20}}),
      Shaped(kBell, {"qwen3_20", 1, kQwen3Vocabulary, {.top_k = 20}}),
      Shaped(kFlat, {"qwen3_flat", 1, kQwen3Vocabulary, {.top_k = kMaxShortlist}}),
      Shaped(kEqual, {"qwen3_equal", 1, kQwen3Vocabulary, {.top_k = kMaxShortlist}}),
      Shaped(kBell, {"llama3_20_64", 64, kLlama3Vocabulary, {.top_k = 20}}),
  };
}

std::vector<RescoreCase> ModelSizedRescoreCases() {
  return {
      {"llama3_top_1", {Codec::kInt4Plus4, 32}, kLlama3Vocabulary, 4096, 1},
      {"llama3_top_20_copy", {Codec::kInt8, 32}, kLlama3Vocabulary, 4096, kMaxRescoredTopK},
      // A simulator takes a minute to pack a whole head, so these have only one of its two sizes.
      {"llama3_rows", {Codec::kInt4Plus4, 32}, kLlama3Vocabulary, 64, 1},
      {"llama3_columns", {Codec::kInt4Plus4, 32}, 2048, 4096, 1},
  };
}

}  // namespace bitsift
