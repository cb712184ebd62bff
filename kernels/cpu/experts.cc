#include "kernels/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {

absl::StatusOr<int64_t> Mixture::Reserve(const Limits& limits) {
  const int64_t visits = int64_t{limits.tokens} * limits.expert_choices;
  groups_.reserve(limits.experts);
  visitors_.resize(visits);
  visits_.resize(visits);
  ASSIGN_OR_RETURN(hidden_, AllocateHostPages(visits * limits.expert_size * sizeof(float)));
  ASSIGN_OR_RETURN(outputs_, AllocateHostPages(visits * limits.expert_inputs * sizeof(float)));
  return visits * (limits.expert_size + limits.expert_inputs + 2) * sizeof(float);
}

void Mixture::Route(const RouteOp& op) {
  const int choices = op.routes.choices;
  constexpr int kFloatsForAnExponential = 32;
  workers_.ForEach(
      op.tokens, int64_t{op.experts} * kFloatsForAnExponential, [&](int64_t token, int /*thread*/) {
        const float* logits = op.logits + token * op.experts;
        std::array<int32_t, kMaxExperts> storage;
        const std::span ranked = std::span(storage).first(op.experts);
        std::iota(ranked.begin(), ranked.end(), 0);
        std::ranges::partial_sort(ranked, ranked.begin() + choices, {}, [&](int32_t expert) {
          return std::pair(std::isnan(logits[expert]) ? -kInfinity : -logits[expert], expert);
        });

        const auto share = [&](int32_t expert) {
          return std::exp(logits[expert] - logits[ranked[0]]);
        };
        double total = 0;
        for (const int32_t expert : ranked.first(op.renormalize ? choices : op.experts))
          total += share(expert);
        for (int i = 0; i < choices; ++i) {
          op.routes.experts[token * choices + i] = ranked[i];
          op.routes.weights[token * choices + i] = share(ranked[i]) / total;
        }
      });
}

void Mixture::GroupByExpert(const ExpertsOp& op) {
  const int choices = op.routes.choices;
  const std::span experts(op.routes.experts, size_t{1} * op.tokens * choices);
  groups_.assign(op.weights.gate->slices(), {});
  for (const int32_t expert : experts) ++groups_[expert].tokens;
  int visits = 0;
  for (int expert = 0; expert < std::ssize(groups_); ++expert) {
    visits += std::exchange(groups_[expert], {.slice = expert, .first_token = visits}).tokens;
  }
  for (int i = 0; i < std::ssize(experts); ++i) {
    TokenGroup& group = groups_[experts[i]];
    visits_[i] = group.first_token + group.tokens++;
    visitors_[visits_[i]] = i / choices;
    if (i / choices < op.coarse_tokens) ++group.coarse_tokens;
  }
}

void Mixture::Experts(const ExpertsOp& op) {
  GroupByExpert(op);
  const int choices = op.routes.choices;
  const std::array gated = {op.weights.gate, op.weights.up};
  products_.Linear({.tokens = op.tokens * choices,
                    .input = op.residual,
                    .input_rows = visitors_.data(),
                    .norm = op.norm,
                    .weights = gated,
                    .activation = op.activation,
                    .gated = true,
                    .output = As<float>(hidden_)},
                   groups_);
  products_.Linear({.tokens = op.tokens * choices,
                    .input = As<float>(hidden_),
                    .weights = {&op.weights.down, 1},
                    .output = As<float>(outputs_),
                    .scale = op.scale},
                   groups_);

  const int64_t width = op.weights.down->rows();
  workers_.ForEach(op.tokens, width * choices, [&](int64_t token, int /*thread*/) {
    float* residual = op.residual + token * width;
    for (int64_t i = token * choices; i < (token + 1) * choices; ++i) {
      const float* output = As<float>(outputs_) + visits_[i] * width;
      const float weight = op.routes.weights[i];
      for (int64_t j = 0; j < width; ++j) residual[j] += weight * output[j];
    }
  });
}

}  // namespace bitsift::cpu
