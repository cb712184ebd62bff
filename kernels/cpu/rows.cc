#include <cstring>
#include <vector>

#include "kernels/cpu/device.h"
#include "kernels/cpu/panels.h"

namespace bitsift::cpu {

template <>
void Plan(const Device& device, const GatherRowsOp& op, ScratchSizes& sizes) {
  device.NeedRows(op.table->columns(), sizes);
}

template <>
void Run(Device& device, const GatherRowsOp& op) {
  const int64_t columns = op.table->columns();
  device.ForEach(op.count, kFloatsWorthAThread, [&](int64_t i, int thread) {
    const std::span<float> values(device.Row(thread), columns);
    PanelWeights::Of(op.table).DecodeRow(0, op.indexes[i], values, PrecisionOf(i, op.coarse_count));
    float* output = op.output + i * columns;
    for (const float value : values) {
      *output = op.accumulate ? *output + op.scale * value : op.scale * value;
      ++output;
    }
  });
}

template <>
void Plan(const Device& /*device*/, const DequantizeOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const DequantizeOp& op) {
  CountRejected(op);
  const int64_t rows = op.stack->rows();
  const int64_t columns = op.stack->columns();
  device.ForEach(op.count * rows, columns, [&](int64_t i, int /*thread*/) {
    const int32_t slice = op.indexes[i / rows];
    if (!IsSlice(*op.stack, slice)) return;
    // Callers of the installed library reserve no scratch memory.
    thread_local std::vector<float> values;
    values.resize(columns);
    PanelWeights::Of(op.stack).DecodeRow(slice, i % rows, values, Precision::kFull);
    StoreDequantized(op, i * columns, values);
  });
}

template <>
void Plan(const Device& /*device*/, const KeepRowsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& /*device*/, const KeepRowsOp& op) {
  for (int i = 0; i < op.count; ++i)
    std::memmove(op.values + i * op.width, op.values + op.indexes[i] * op.width,
                 op.width * sizeof(float));
}

template <>
void Plan(const Device& /*device*/, const CopyRowsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& /*device*/, const CopyRowsOp& op) {
  for (int i = 0; i < op.count; ++i) {
    if (float* const to = op.Target(i)) std::memcpy(to, op.Source(i), op.width * sizeof(float));
  }
}

template <>
void Plan(const Device& /*device*/, const AddNormedOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const AddNormedOp& op) {
  device.ForEach(op.tokens, op.width,
                 [&](int64_t token, int /*thread*/) { device.kernels.add_normed(op, token); });
}

template <>
void Plan(const Device& /*device*/, const GateOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const GateOp& op) {
  device.ForEach(op.tokens, op.width,
                 [&](int64_t token, int /*thread*/) { device.kernels.gate(op, token); });
}

template <>
void Plan(const Device& /*device*/, const GatedNormOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const GatedNormOp& op) {
  const int64_t groups = op.width / op.group;
  device.ForEach(op.tokens * groups, op.group, [&](int64_t i, int /*thread*/) {
    device.kernels.gated_norm(op, i / groups, i % groups * op.group);
  });
}

template <>
void Plan(const Device& /*device*/, const SoftCapOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const SoftCapOp& op) {
  device.pool.ParallelFor(op.count, kFloatsWorthAThread,
                          [&](int64_t begin, int64_t end, int /*thread*/) {
                            device.kernels.soft_cap({end - begin, op.values + begin, op.cap});
                          });
}

}  // namespace bitsift::cpu
