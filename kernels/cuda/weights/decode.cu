// Decodes weights into scratch memory, for cuBLASLt.

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/product.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kDecodeThreads = 128;
constexpr int kDecodeWarps = kDecodeThreads / kWarpSize;

// A block decodes part of a strip, and a warp a tile at a time.
template <typename Decoder>
__global__ void DecodeSlice(const __grid_constant__ Product product, Slice slice) {
  const int lane = threadIdx.x % kWarpSize;
  const Strip strip = StripOf(product, slice.first_pair + blockIdx.x / 2, blockIdx.x % 2);
  const PackedMatrix& matrix = product.matrices[strip.matrix];
  const int64_t row_octets = matrix.tiles * (kTileColumns / kOctet);
  uint4* upper_row = reinterpret_cast<uint4*>(slice.weights) +
                     (blockIdx.x * kStripRows + lane / 4) * row_octets + lane % 4;

  for (int tile = blockIdx.y * kDecodeWarps + threadIdx.x / kWarpSize; tile < matrix.tiles;
       tile += gridDim.y * kDecodeWarps) {
    uint4 octets[kLaneOctets];
    DecodeTile<Decoder>(TileCodes<Decoder>(matrix, strip.index, tile) + lane, lane, octets);
#pragma unroll
    for (int i = 0; i < kTileUnits; ++i) {
      const int unit = tile * kTileUnits + i;
      uint4 upper = octets[2 * i];
      uint4 lower = octets[2 * i + 1];
      if constexpr (Decoder::kScaled)
        LaneTerms<Decoder>(matrix, strip.index, unit, lane).Narrow().Apply(upper, lower);
      upper_row[4 * unit] = upper;
      upper_row[4 * unit + kHalfStrip * row_octets] = lower;
    }
  }
}

}  // namespace

void LaunchDecodeSlice(const Queue& queue, const Product& product, const Slice& slice) {
  constexpr int kTilesForAWarp = 4;
  const dim3 grid(2 * slice.pairs, CeilDiv(product.tiles(), kDecodeWarps * kTilesForAWarp));
  WithDecoder(product.format.codec, product.precision, [&]<typename Decoder>(Decoder) {
    DecodeSlice<Decoder><<<grid, kDecodeThreads, 0, queue.stream>>>(product, slice);
  });
}

}  // namespace bitsift::gpu
