// The last step of split-KV: merges the partial results of each query's context.

#include <cmath>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {
namespace {

// A warp takes 32 elements of a query. Some part holds its own position, so the peak is finite,
// and an empty part gets the weight e^-infinity = 0.
__global__ void MergeSplitKv(SplitKv parts, int head_size, float* output) {
  const int64_t query = blockIdx.x;
  const float2* weights = parts.weights + query * parts.count;
  float peak = -INFINITY;
  for (int part = threadIdx.x; part < parts.count; part += kWarpSize) {
    peak = max(peak, weights[part].x);
  }
  peak = WarpReduce(peak, Max());

  const int element = blockIdx.y * kWarpSize + threadIdx.x;
  if (element >= head_size) return;
  const float* values = parts.values + query * parts.count * head_size + element;
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < parts.count; ++part) {
    const float2 peak_and_total = weights[part];
    const float shrink = expf(peak_and_total.x - peak);
    total += shrink * peak_and_total.y;
    sum += shrink * values[part * head_size];
  }
  output[query * head_size + element] = sum / total;
}

}  // namespace

void LaunchMergeSplitKv(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  const dim3 grid(op.batch.tokens * op.shape.heads, CeilDiv(op.shape.head_size, kWarpSize));
  MergeSplitKv<<<grid, kWarpSize, 0, queue.stream>>>(parts, op.shape.head_size, op.output);
}

}  // namespace bitsift::gpu
