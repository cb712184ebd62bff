#include "kernels/cuda/rows/elementwise.h"

#include <algorithm>

#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kCapThreads = 256;

// A block takes a token. The second pass finds it in the L1 cache.
__global__ __launch_bounds__(kMaxThreads) void AddNormed(const __grid_constant__ AddNormedOp op) {
  const float* input = op.input + blockIdx.x * op.width;
  float* output = op.output + blockIdx.x * op.width;
  float squares = 0;
  for (int i = threadIdx.x; i < op.width; i += blockDim.x) squares += input[i] * input[i];
  const float gain = rsqrtf(BlockReduce(squares, Sum()) / op.width + op.norm.epsilon);
  for (int i = threadIdx.x; i < op.width; i += blockDim.x)
    output[i] += input[i] * gain * op.norm.weight[i];
}

__global__ void SoftCap(SoftCapOp op) {
  const int64_t i = int64_t{blockIdx.x} * kCapThreads + threadIdx.x;
  if (i >= op.count) return;
  const float x = op.values[i];
  if (!isinf(x)) op.values[i] = op.cap * tanhf(x / op.cap);
}

}  // namespace

void LaunchAddNormed(const Queue& queue, const AddNormedOp& op) {
  const int threads = std::min<int64_t>(RoundUp(CeilDiv(op.width, 4), kWarpSize), kMaxThreads);
  AddNormed<<<op.tokens, threads, 0, queue.stream>>>(op);
}

void LaunchSoftCap(const Queue& queue, const SoftCapOp& op) {
  SoftCap<<<CeilDiv(op.count, kCapThreads), kCapThreads, 0, queue.stream>>>(op);
}

}  // namespace bitsift::gpu
