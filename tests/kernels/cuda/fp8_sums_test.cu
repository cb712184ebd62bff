// The loop of the mma.sync kernel in FP8, as code for sm_89 whatever the build's architectures are.
// It is a program of its own, as ptxsim cannot run it as sm_80.

#include <cstdio>

#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace {

// Llama-3-8B's longest rows.
constexpr int kColumns = 14336;
// Four E4M3 values of 1.875, whose square has the most bits that a product can.
constexpr uint32_t kOperands = 0x3F3F3F3F;
constexpr double kExact = kColumns * 1.875 * 1.875;

// Gives the sum as the kernel makes it, and as it would be if it stayed in the accumulator.
__global__ void SumRow(float* results) {
  using namespace bitsift::gpu;
  const uint4 operands = {kOperands, kOperands, kOperands, kOperands};
  const uint4 weights[kLaneOctets] = {operands, operands};
  float promoted[4] = {};
  float accumulated[4] = {};
  for (int tile = 0; tile < kColumns / kTileColumns; ++tile) {
    AddByteTile(weights, operands, promoted);
    MmaBytes(operands, kOperands, kOperands, accumulated);
    MmaBytes(operands, kOperands, kOperands, accumulated);
  }
  if (threadIdx.x > 0) return;
  results[0] = promoted[0];
  results[1] = accumulated[0];
}

}  // namespace

int main() {
  float* results = nullptr;
  if (cudaMallocHost(&results, 2 * sizeof(float)) != cudaSuccess) return 1;
  SumRow<<<1, bitsift::gpu::kWarpSize>>>(results);
  if (cudaDeviceSynchronize() != cudaSuccess) return 1;
  std::printf("exact %g, promoted %g, left in the accumulator %g\n", kExact, results[0],
              results[1]);
  // The second sum shows that the device does accumulate in 13 bits.
  return fabs(results[0] / kExact - 1) < 0x1p-11 && fabs(results[1] / kExact - 1) > 0x1p-8 ? 0 : 1;
}
