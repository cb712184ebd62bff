// Cuts the operations that keep a state into tiles for the threads.

#include <algorithm>

#include "kernels/cpu/device.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& /*device*/, const CausalConvOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const CausalConvOp& op) {
  const int64_t tiles = CeilDiv(op.shape.channels, kConvTileChannels);
  device.ForEach(op.batch.sequences * tiles, int64_t{op.shape.taps} * kConvTileChannels,
                 [&](int64_t i, int /*thread*/) {
                   device.kernels.convolve_start(op, i / tiles, i % tiles * kConvTileChannels);
                 });
  if (op.batch.longest_run < op.shape.taps) return;
  device.ForEach(op.batch.tokens, op.shape.channels,
                 [&](int64_t token, int /*thread*/) { device.kernels.convolve_later(op, token); });
}

template <>
void Plan(const Device& device, const RecurrenceOp& op, ScratchSizes& sizes) {
  device.NeedRows(op.shape.state_floats() / op.shape.heads, sizes);
}

template <>
void Run(Device& device, const RecurrenceOp& op) {
  // A tile is a whole head, which prepares its keys once, unless that leaves a thread fewer than
  // this many. Beside a long run, the short ones do not count.
  constexpr int64_t kTilesForAThread = 4;
  const int64_t busy_heads = int64_t{op.batch.tokens} / op.batch.longest_run * op.shape.heads;
  const int head_strips = CeilDiv(op.shape.value_size, kStateStripValues);
  const int strips =
      CeilDiv(head_strips, CeilDiv(kTilesForAThread * device.pool.threads(), busy_heads));
  const int64_t parts = CeilDiv(head_strips, strips);
  device.ForEach(parts * op.batch.sequences * op.shape.heads,
                 int64_t{op.batch.longest_run} * strips * kStateStripValues * op.shape.key_size,
                 [&](int64_t i, int thread) {
                   const int first = i % parts * strips;
                   device.kernels.recur(op,
                                        {.sequence = static_cast<int>(i / parts / op.shape.heads),
                                         .head = static_cast<int>(i / parts % op.shape.heads),
                                         .first_strip = first,
                                         .end_strip = std::min(first + strips, head_strips)},
                                        device.Row(thread));
                 });
}

}  // namespace bitsift::cpu
