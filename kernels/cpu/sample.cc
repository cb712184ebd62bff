#include <algorithm>

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& /*device*/, const RecordTokensOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& /*device*/, const RecordTokensOp& op) {
  for (int i = 0; i < op.batch.tokens; ++i) {
    int32_t& token = op.tokens[i];
    if (token < 0) token = std::max(op.previous[PendingToken(token)].token, 0);
    op.history[SlotOf(op.batch, op.batch.token_sequences[i], op.batch.positions[i])] = token;
  }
}

template <>
void Plan(const Device& device, const SampleOp& op, ScratchSizes& sizes) {
  device.NeedRows(op.vocabulary, sizes);
}

template <>
void Run(Device& device, const SampleOp& op) {
  device.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
    op.results[row] = device.kernels.sample(op, row, device.Row(thread));
  });
}

}  // namespace bitsift::cpu
