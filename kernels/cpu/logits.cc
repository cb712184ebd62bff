#include <bit>

#include "kernels/cpu/device.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& device, const ShortlistOp& op, ScratchSizes& sizes) {
  device.NeedRows(op.vocabulary, sizes);
}

template <>
void Run(Device& device, const ShortlistOp& op) {
  device.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
    device.kernels.shortlist(op, row, device.Row(thread));
  });
}

template <>
void Plan(const Device& /*device*/, const MaskOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& /*device*/, const MaskOp& op) {
  const int words = MaskWords(op.vocabulary);
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.row_masks[row] == kNoMask) continue;
    const uint32_t* mask = op.masks + int64_t{op.row_masks[row]} * words;
    for (int word = 0; word < words; ++word) {
      for (uint32_t refused = ~mask[word]; refused != 0; refused &= refused - 1) {
        const int token = 32 * word + std::countr_zero(refused);
        if (token < op.vocabulary) op.logits[row * op.vocabulary + token] = -kInfinity;
      }
    }
  }
}

template <>
void Plan(const Device& /*device*/, const BiasOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& /*device*/, const BiasOp& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.offsets != nullptr) {
      const float offset = op.offsets[row];
      for (float& logit : std::span(op.logits + row * op.vocabulary, op.vocabulary))
        logit += offset;
      continue;
    }
    for (int i = op.starts[row]; i < op.starts[row + 1]; ++i) {
      op.logits[row * op.vocabulary + op.biases[i].token] += op.biases[i].bias;
    }
  }
}

template <>
void Plan(const Device& device, const LogprobsOp& op, ScratchSizes& sizes) {
  device.NeedRows(op.vocabulary, sizes);
}

template <>
void Run(Device& device, const LogprobsOp& op) {
  device.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
    device.kernels.logprobs(op, row, device.Row(thread));
  });
}

}  // namespace bitsift::cpu
