// RescoreOp. Rows are interleaved, so a panel is the least that can be read.
#pragma once

#include <vector>

#include "kernels/cpu/products.h"

namespace bitsift::cpu {

class Rescorer {
 public:
  Rescorer(Workers& workers, Products& products) : workers_(workers), products_(products) {}

  void Reserve(const Limits& limits);
  void Run(const RescoreOp& op);

 private:
  void BoundPanels(const LinearWork& work, int token);
  // Returns how many panels it read.
  int64_t RescoreToken(const LinearWork& work, int token, int top_k);
  void RescorePanels(const LinearWork& work, int token, std::span<const int32_t> panels);
  std::span<float> LogitsOf(const LinearWork& work, int token, int64_t panel) const;

  Workers& workers_;
  Products& products_;
  // Members only so that they keep their capacity.
  std::vector<float> group_squares_;
  std::vector<PanelBound> bounds_;
  std::vector<int32_t> panels_;
  std::vector<float> rescored_;
};

}  // namespace bitsift::cpu
