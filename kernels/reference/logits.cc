#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference.h"

namespace bitsift::reference {

double LogSumExp(std::span<const float> logits) {
  const double best = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - best);
  return best + std::log(total);
}

std::vector<int32_t> Best(std::span<const float> values, int count) {
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) {
    return std::isnan(values[id]) ? kInfinity : values[id];
  });
  ids.resize(count);
  return ids;
}

template <>
void Run(const ShortlistOp& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    std::vector<int32_t> ids =
        Best(std::span(op.logits + row * op.vocabulary, op.vocabulary), op.count);
    std::ranges::sort(ids);
    std::ranges::copy(ids, op.ids + row * op.count);
  }
}

template <>
void Run(const MaskOp& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.row_masks[row] == kNoMask) continue;
    const uint32_t* mask = op.masks + int64_t{op.row_masks[row]} * MaskWords(op.vocabulary);
    for (int token = 0; token < op.vocabulary; ++token) {
      if ((mask[token / 32] >> token % 32 & 1) == 0)
        op.logits[row * op.vocabulary + token] = -kInfinity;
    }
  }
}

template <>
void Run(const BiasOp& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    float* logits = op.logits + row * op.vocabulary;
    if (op.offsets != nullptr) {
      for (int token = 0; token < op.vocabulary; ++token) logits[token] += op.offsets[row];
    } else {
      for (int i = op.starts[row]; i < op.starts[row + 1]; ++i)
        logits[op.biases[i].token] += op.biases[i].bias;
    }
  }
}

template <>
void Run(const LogprobsOp& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    const std::span logits(op.logits + row * op.vocabulary, op.vocabulary);
    const double log_total = LogSumExp(logits);
    for (int64_t i = row * op.count; i < (row + 1) * op.count; ++i) {
      op.results[i] = {op.ids[i], static_cast<float>(logits[op.ids[i]] - log_total)};
    }
  }
}

}  // namespace bitsift::reference
