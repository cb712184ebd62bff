// The kernels around cuBLASLt: one dequantizes weights into scratch memory, and one is the
// epilogue.

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/epilogue.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kDecodeThreads = 128;
constexpr int kDecodeWarps = kDecodeThreads / kWarpSize;

// A block decodes part of a strip, and a warp a tile at a time.
template <typename Decoder>
__global__ void DequantizeSlice(const __grid_constant__ Gemm gemm, CublasSlice slice) {
  const int lane = threadIdx.x % kWarpSize;
  const Strip strip = StripOf(gemm, slice.first_pair + blockIdx.x / 2, blockIdx.x % 2);
  const PackedMatrix& matrix = gemm.matrices[strip.matrix];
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
        LaneParams<Decoder>(matrix, strip.index, unit, lane).Narrow().Apply(upper, lower);
      upper_row[4 * unit] = upper;
      upper_row[4 * unit + kHalfStrip * row_octets] = lower;
    }
  }
}

constexpr int kEpilogueThreads = 256;
constexpr int kEpilogueTokens = 8;

// A thread finishes a row of both strips of a pair, for a few tokens.
__global__ void CublasEpilogue(const __grid_constant__ Gemm gemm, CublasSlice slice) {
  const int thread = blockIdx.y * kEpilogueThreads + threadIdx.x;
  const int pair = thread / kStripRows;
  const int row = thread % kStripRows;
  if (pair >= slice.pairs) return;
  const RowPair rows(gemm, slice.first_pair + pair, row);
  const int first = blockIdx.x * kEpilogueTokens;
  for (int token = first; token < min(first + kEpilogueTokens, gemm.tokens); ++token) {
    const float* sums = slice.sums + (int64_t{token} * slice.pairs + pair) * kPairRows + row;
    rows.Finish(gemm, token, {sums[0], sums[kStripRows]},
                rows.Fetch(gemm, gemm.operands.scales, token));
  }
}

}  // namespace

void LaunchDequantizeSlice(const Queue& queue, const Gemm& gemm, const CublasSlice& slice) {
  constexpr int kTilesForAWarp = 4;
  const dim3 grid(2 * slice.pairs, CeilDiv(gemm.tiles(), kDecodeWarps * kTilesForAWarp));
  WithDecoder(gemm.format.codec, gemm.precision, [&]<typename Decoder>(Decoder) {
    DequantizeSlice<Decoder><<<grid, kDecodeThreads, 0, queue.stream>>>(gemm, slice);
  });
}

void LaunchCublasEpilogue(const Queue& queue, const Gemm& gemm, const CublasSlice& slice) {
  const dim3 grid(CeilDiv(gemm.tokens, kEpilogueTokens),
                  CeilDiv(slice.pairs * kStripRows, kEpilogueThreads));
  CublasEpilogue<<<grid, kEpilogueThreads, 0, queue.stream>>>(gemm, slice);
}

}  // namespace bitsift::gpu
