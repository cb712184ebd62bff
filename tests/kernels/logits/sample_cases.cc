// The cases of sampling.

#include "tests/kernels/cases.h"

namespace bitsift {

std::vector<SampleCase> SampleCases() {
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
  };
}

std::vector<SampleCase> ModelSizedSampleCases() {
  return {
      {"llama3_greedy", 1, 128256, {.temperature = 0}},
      {"llama3_top_p", 1, 128256, {.temperature = 0.6F, .top_p = 0.9F}},
      {"llama3_all_filters_64", 64, 128256, {.top_k = 40, .top_p = 0.9F, .min_p = 0.02F}},
  };
}

}  // namespace bitsift
