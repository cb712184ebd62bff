// The last step of split-KV: merges the partial results of each query's context.

#include <cmath>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {
namespace {

// A warp takes 32 elements of a query. Some part holds its own position, so the peak is finite,
// and an empty part gets the weight e^-infinity = 0. Its values need not have been written.
__global__ void MergeSplitKv(SplitKv parts, SoftmaxOutput output) {
  const int64_t query = blockIdx.x;
  const float2* weights = parts.weights + query * parts.count;
  float peak = -INFINITY;
  for (int part = threadIdx.x; part < parts.count; part += kWarpSize) {
    peak = max(peak, weights[part].x);
  }
  peak = WarpReduce(peak, Max());

  const int element = blockIdx.y * kWarpSize + threadIdx.x;
  if (element >= output.size) return;
  const int64_t first = query * parts.count * output.size + element;
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < parts.count; ++part) {
    const float2 peak_and_total = weights[part];
    const float shrink = expf(peak_and_total.x - peak);
    total += shrink * peak_and_total.y;
    const int64_t index = first + part * output.size;
    float value = 0;
    if (peak_and_total.x != -INFINITY) {
      value = parts.narrow
                  ? peak_and_total.y * __half2float(reinterpret_cast<__half*>(parts.values)[index])
                  : parts.values[index];
    }
    sum += shrink * value;
  }
  output.values[query * output.size + element] = sum * FinishSoftmax(output, query, {peak, total});
}

}  // namespace

void LaunchMergeSplitKv(const Queue& queue, int64_t queries, const SplitKv& parts,
                        const SoftmaxOutput& output) {
  const dim3 grid(queries, CeilDiv(output.size, kWarpSize));
  MergeSplitKv<<<grid, kWarpSize, 0, queue.stream>>>(parts, output);
}

}  // namespace bitsift::gpu
