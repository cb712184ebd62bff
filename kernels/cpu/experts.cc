// A token-expert pair is one token's use of one expert. Pairs are sorted by expert, and then by
// token, so that a grouped GEMM reads each expert once.

#include <algorithm>
#include <utility>

#include "kernels/cpu/linear.h"

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<TokenGroup> kExpertGroups{{"the experts' groups of tokens"}};  // [experts]
constexpr ScratchArray<int32_t> kPairTokens{{"the experts' tokens"}};                 // [pairs]
constexpr ScratchArray<int32_t> kRoutePairs{{"the routes' pairs"}};     // [tokens][choices]
constexpr ScratchArray<float> kHidden{{"the experts' hidden values"}};  // [pairs][gate rows]
constexpr ScratchArray<float> kOutputs{{"the experts' outputs"}};       // [pairs][down rows]

// A counting sort, which fills kPairTokens and kRoutePairs.
std::span<const TokenGroup> SortPairsByExpert(const Scratch& scratch, const ExpertsOp& op) {
  const int choices = op.routes.choices;
  const std::span experts(op.routes.experts, size_t{1} * op.tokens * choices);
  const std::span<TokenGroup> groups = scratch[kExpertGroups].first(op.weights.gate->slices());
  std::ranges::fill(groups, TokenGroup{});
  for (const int32_t expert : experts) ++groups[expert].tokens;
  int pairs = 0;
  for (int expert = 0; expert < std::ssize(groups); ++expert) {
    pairs += std::exchange(groups[expert], {.slice = expert, .first_token = pairs}).tokens;
  }
  const std::span<int32_t> route_pairs = scratch[kRoutePairs];
  const std::span<int32_t> pair_tokens = scratch[kPairTokens];
  for (int i = 0; i < std::ssize(experts); ++i) {
    TokenGroup& group = groups[experts[i]];
    route_pairs[i] = group.first_token + group.tokens++;
    pair_tokens[route_pairs[i]] = i / choices;
    if (i / choices < op.coarse_tokens) ++group.coarse_tokens;
  }
  return groups;
}

}  // namespace

template <>
void Plan(const Device& device, const ExpertsOp& op, ScratchSizes& sizes) {
  const Weights& gate = *op.weights.gate;
  const int64_t pairs = int64_t{op.tokens} * op.routes.choices;
  PlanGroupedGemm(device, pairs, std::max(gate.columns(), gate.rows()), gate.slices(), sizes);
  sizes.Need(kExpertGroups, gate.slices());
  sizes.Need(kPairTokens, pairs);
  sizes.Need(kRoutePairs, pairs);
  sizes.Need(kHidden, pairs * gate.rows());
  sizes.Need(kOutputs, pairs * gate.columns());
}

template <>
void Run(Device& device, const ExpertsOp& op) {
  const std::span<const TokenGroup> groups = SortPairsByExpert(device.scratch, op);
  const int choices = op.routes.choices;
  float* const hidden = device.scratch[kHidden].data();
  float* const outputs = device.scratch[kOutputs].data();
  const auto& [gate, up, down] = op.weights;
  Gemm(device,
       {.tokens = op.tokens * choices,
        .input = op.input,
        .input_rows = device.scratch[kPairTokens].data(),
        .norm = op.norm,
        .weights = up != nullptr ? MatrixList{gate, up} : MatrixList{gate},
        .bias = op.input_bias,
        .activation = op.activation,
        .gated = up != nullptr,
        .output = hidden,
        .input_bits = op.input_bits},
       groups);
  Gemm(device,
       {.tokens = op.tokens * choices,
        .input = hidden,
        .weights = {down},
        .bias = op.output_bias,
        .output = outputs,
        .scale = op.scale,
        .input_bits = op.input_bits},
       groups);

  const std::span<const int32_t> route_pairs = device.scratch[kRoutePairs];
  const int64_t width = down->rows();
  device.ForEach(op.tokens, width * choices, [&](int64_t token, int /*thread*/) {
    float* sums = op.output + token * width;
    if (!op.accumulate) std::fill_n(sums, width, 0.0F);
    for (int64_t i = token * choices; i < (token + 1) * choices; ++i) {
      const float* output = outputs + route_pairs[i] * width;
      const float weight = op.routes.weights[i];
      for (int64_t j = 0; j < width; ++j) sums[j] += weight * output[j];
    }
  });
}

}  // namespace bitsift::cpu
