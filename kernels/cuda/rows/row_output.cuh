// What the kernels that read single rows of a matrix share. They do without the tensor cores.
#pragma once

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

inline constexpr int kRowLanes = 4;  // that share a row of a tile

// A token's 16-bit operands, in the layout of the small-batch kernel.
__device__ inline const uint4* OperandOctets(const Operands& operands, const PackedMatrix& matrix,
                                             int64_t token) {
  return reinterpret_cast<const uint4*>(operands.values) +
         token * matrix.tiles * (kTileColumns / kOctet);
}

template <typename Operand>
__device__ void WidenOctet(uint4 octet, float (&values)[kOctet]) {
  const Pair pairs[] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    const float2 two = Widen<Operand>(pairs[i / 2]);
    values[i] = two.x;
    values[i + 1] = two.y;
  }
}

inline constexpr int kWarpTiles = kWarpSize / kRowLanes;  // of a row, that a warp reads at once

// One of `parts` terms of a row's product with a token's operands. The whole warp must call it.
template <typename Decoder>
__device__ float PartialProduct(const PackedMatrix& matrix, const uint4* octets, int row, int part,
                                int parts) {
  const int lane = threadIdx.x % kWarpSize;
  float sum = 0;
#pragma unroll 1
  for (int tile = part * kWarpTiles + lane / kRowLanes; tile < matrix.tiles;
       tile += parts * kWarpTiles) {
    VisitRowOctets<Decoder>(
        matrix, row, tile, lane % kRowLanes, [&](int column, const float (&weights)[kOctet]) {
          float inputs[kOctet];
          WidenOctet<typename Decoder::Operand>(octets[column / kOctet], inputs);
#pragma unroll
          for (int i = 0; i < kOctet; ++i) sum += weights[i] * inputs[i];
        });
  }
  return WarpReduce(sum, Sum());
}

// An output of an operation that has one matrix and no activation, from its row's whole product.
__device__ inline float RowOutput(const LinearOp& op, const Operands& operands, int64_t token,
                                  int row, float product) {
  const float bias = op.bias != nullptr ? op.bias[row] : 0;
  return (product * operands.scales[token] + bias) * op.scale;
}

// Calls launch(decoder, first, count) for the coarse items and for the rest, if there are any.
template <typename Launcher>
void ForEachPrecision(Codec codec, int count, int coarse_count, Launcher launch) {
  const int coarse = codec == Codec::kInt4Plus4 ? coarse_count : 0;
  if (coarse > 0)
    WithDecoder(codec, Precision::kCoarse, [&](auto decoder) { launch(decoder, 0, coarse); });
  if (coarse < count)
    WithDecoder(codec, Precision::kFull,
                [&](auto decoder) { launch(decoder, coarse, count - coarse); });
}

// Enough for a loop over the grid to fill the device.
inline int BlocksFor(const Queue& queue, int64_t items) {
  return std::min<int64_t>(items, 16 * queue.multiprocessors);
}

}  // namespace bitsift::gpu
