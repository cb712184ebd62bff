// Mixtures of experts.
#pragma once

#include <vector>

#include "kernels/cpu/products.h"

namespace bitsift::cpu {

class Mixture {
 public:
  Mixture(Workers& workers, Products& products) : workers_(workers), products_(products) {}

  absl::StatusOr<int64_t> Reserve(const Limits& limits);

  void Route(const RouteOp& op);
  void Experts(const ExpertsOp& op);

 private:
  void GroupByExpert(const ExpertsOp& op);

  Workers& workers_;
  Products& products_;
  // A visit is one token's use of one expert. Those of an expert are neighbours, in the order of
  // their tokens, so its weights are read once for all.
  std::vector<TokenGroup> groups_;
  std::vector<int32_t> visitors_;  // [visits]: tokens
  std::vector<int32_t> visits_;    // [tokens][choices]
  Buffer hidden_;                  // [visits][an expert's size]
  Buffer outputs_;                 // [visits][the residual's width]
};

}  // namespace bitsift::cpu
