#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

// Rules out the experts of all but the best groups.
void KeepBestGroups(const RouteOp& op, std::span<float> keys) {
  const size_t size = op.experts / op.groups;
  std::vector<float> group_keys;
  for (int group = 0; group < op.groups; ++group) {
    const std::span<const float> members = keys.subspan(group * size, size);
    const std::vector<int32_t> best = Best(members, 2);
    group_keys.push_back(members[best[0]] + members[best[1]]);
  }
  const std::vector<int32_t> ranked = Best(group_keys, op.groups);
  for (const int32_t group : std::span(ranked).subspan(op.chosen_groups))
    std::ranges::fill(keys.subspan(group * size, size), -std::numeric_limits<float>::infinity());
}

const float* BiasOf(const float* biases, int64_t index) {
  return biases == nullptr ? nullptr : biases + index;
}

std::vector<float> RunExpert(const ExpertsOp& op, int expert, std::span<const float> input,
                             Precision precision) {
  const auto& [gate, up, down] = op.weights;
  const int64_t rows = gate->rows();
  const int64_t first_bias = expert * rows * (up != nullptr ? 2 : 1);
  std::vector<float> hidden =
      Multiply(*gate, expert, input, precision, BiasOf(op.input_bias, first_bias));
  if (up == nullptr) {
    for (float& value : hidden) value = Activate(op.activation, value);
  } else {
    const std::vector<float> ups =
        Multiply(*up, expert, input, precision, BiasOf(op.input_bias, first_bias + rows));
    for (int64_t i = 0; i < rows; ++i) hidden[i] = GatedUnit(op.activation, hidden[i], ups[i]);
  }
  return Multiply(*down, expert, hidden, precision, BiasOf(op.output_bias, expert * down->rows()));
}

}  // namespace

template <>
void Run(const RouteOp& op) {
  const Routes& routes = op.routes;
  for (int64_t token = 0; token < op.tokens; ++token) {
    const std::span<const float> logits(op.logits + token * (op.experts + op.extra_width),
                                        op.experts);
    const double highest = logits[Best(logits, 1)[0]];
    double all = 0;
    for (const float logit : logits) all += std::exp(logit - highest);
    const auto score = [&](int expert) {
      return op.scoring == Scoring::kSigmoid ? Sigmoid(logits[expert])
                                             : std::exp(logits[expert] - highest) / all;
    };
    std::vector<float> keys(logits.begin(), logits.end());
    if (op.bias != nullptr || op.groups > 1) {
      for (int i = 0; i < op.experts; ++i)
        keys[i] = score(i) + (op.bias != nullptr ? op.bias[i] : 0);
      if (op.groups > 1) KeepBestGroups(op, keys);
    }
    const std::vector<int32_t> chosen = Best(keys, routes.choices);
    double total = 0;
    for (const int32_t expert : chosen) total += score(expert);
    for (int i = 0; i < routes.choices; ++i) {
      routes.experts[token * routes.choices + i] = chosen[i];
      routes.weights[token * routes.choices + i] =
          score(chosen[i]) / (op.renormalize ? total : 1) *
          (op.factors != nullptr ? op.factors[chosen[i]] : 1);
    }
  }
}

template <>
void Run(const ExpertsOp& op) {
  const int64_t width = op.weights.gate->columns();
  for (int64_t token = 0; token < op.tokens; ++token) {
    std::vector<float> input(op.input + token * width, op.input + (token + 1) * width);
    Normalize(op.norm, input);
    float* sums = op.output + token * width;
    if (!op.accumulate) std::fill_n(sums, width, 0.0F);
    for (int64_t i = token * op.routes.choices; i < (token + 1) * op.routes.choices; ++i) {
      const std::vector<float> output =
          RunExpert(op, op.routes.experts[i], input, PrecisionOf(token, op.coarse_tokens));
      for (int64_t j = 0; j < width; ++j) sums[j] += op.scale * op.routes.weights[i] * output[j];
    }
  }
}

}  // namespace bitsift::reference
