// The gates that follow attention or a recurrence.
//
// A thread takes a few values, a block's width apart, and loads them all before it stores any. So
// the loads overlap, and are coalesced however the rows are aligned.

#include <algorithm>

#include "kernels/cuda/device/gates.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreadValues = 4;
constexpr int kGateThreads = 128;
constexpr int kMostNormThreads = 1024;

// The grid is [tokens][parts of a row].
__global__ __launch_bounds__(kGateThreads) void Gate(const __grid_constant__ GateOp op) {
  float* row = op.values + blockIdx.x * op.width;
  const float* row_gates = op.gates + blockIdx.x * op.gate_stride;
  const unsigned first = blockIdx.y * kGateThreads * kThreadValues + threadIdx.x;
  AwaitEarlierKernels();
  float values[kThreadValues];
  float gates[kThreadValues];
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const unsigned column = first + i * kGateThreads;
    values[i] = column < op.width ? row[column] : 0;
    gates[i] = column < op.width ? row_gates[column / static_cast<unsigned>(op.span)] : 0;
  }
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    if (op.function == GateFunction::kSigmoid) gates[i] = Sigmoid(gates[i]);
    if (op.function == GateFunction::kSoftplus) gates[i] = Softplus(gates[i]);
    const unsigned column = first + i * kGateThreads;
    if (column < op.width) row[column] = values[i] * gates[i];
  }
}

// A thread's results before the norm's gain, and its share of the sum of squares.
struct UnnormedValues {
  float results[kThreadValues];
  float squares;
};

// The grid is [tokens][groups / blockDim.y]. A group has a warp or the whole block.
__global__ __launch_bounds__(kMostNormThreads) void GatedNorm(
    const __grid_constant__ GatedNormOp op) {
  const int size = op.group;
  const int start = (blockIdx.y * blockDim.y + threadIdx.y) * size;
  AwaitEarlierKernels();
  if (start >= op.width) return;
  float* group = op.values + blockIdx.x * op.width + start;
  const float* group_gates = op.gates + blockIdx.x * op.gate_stride + start;
  const float* group_weights = op.norm.weight + (op.shares_weights ? 0 : start);
  const auto load = [&](int first) {
    float values[kThreadValues];
    float gates[kThreadValues];
    UnnormedValues part{};
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) {
      const int column = first + i * blockDim.x;
      values[i] = column < size ? group[column] : 0;
      gates[i] = column < size ? group_gates[column] : 0;
      part.results[i] = column < size ? group_weights[column] : 0;
    }
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) {
      const float gated = values[i] * Silu(gates[i]);
      const float normed = op.gates_first ? gated : values[i];
      part.squares += normed * normed;
      part.results[i] *= gated;
    }
    return part;
  };
  // Only a group of over 4,096 values has more than its first part, and is read twice.
  const int step = blockDim.x * kThreadValues;
  UnnormedValues part = load(threadIdx.x);
  float squares = part.squares;
  for (int first = threadIdx.x + step; first < size; first += step) squares += load(first).squares;
  squares = blockDim.x == kWarpSize ? WarpReduce(squares, Sum()) : BlockReduce(squares, Sum());
  const float gain = rsqrtf(squares / size + op.norm.epsilon);
  for (int first = threadIdx.x; first < size; first += step) {
    if (first >= step) part = load(first);
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) {
      const int column = first + i * blockDim.x;
      if (column < size) group[column] = part.results[i] * gain;
    }
  }
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const GateOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const GateOp& op) {
  device.Enqueue(op.tokens, "gating", [&](const Queue& queue) {
    const dim3 blocks(op.tokens, CeilDiv(op.width, kGateThreads * kThreadValues));
    Launch(queue, {blocks, kGateThreads}, Gate, op);
  });
}

template <>
void Plan(const Device& /*device*/, const GatedNormOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const GatedNormOp& op) {
  device.Enqueue(op.tokens, "norming and gating", [&](const Queue& queue) {
    const int threads =
        std::min<int64_t>(RoundUp(CeilDiv(op.group, kThreadValues), kWarpSize), kMostNormThreads);
    const int groups = threads == kWarpSize ? kGateThreads / kWarpSize : 1;
    const dim3 blocks(op.tokens, CeilDiv(op.width / op.group, groups));
    Launch(queue, {blocks, dim3(threads, groups)}, GatedNorm, op);
  });
}

}  // namespace bitsift::gpu
