// The kernels around cuBLASLt: one dequantizes weights into scratch memory, and one is the
// epilogue.

#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/gemm_decoders.cuh"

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
  constexpr GemmType kType = kGemmTypeOf<Decoder>;
  constexpr int kTileQuads = TileOperandBytes(kType) / sizeof(uint4);
  const int64_t row_quads = matrix.tiles * kTileQuads;
  uint4* upper_row = reinterpret_cast<uint4*>(slice.weights) +
                     (blockIdx.x * kStripRows + lane / 4) * row_quads + lane % 4;

  for (int tile = blockIdx.y * kDecodeWarps + threadIdx.x / kWarpSize; tile < matrix.tiles;
       tile += gridDim.y * kDecodeWarps) {
    uint4 octets[kLaneOctets];
    DecodeTile<Decoder>(TileCodes<Decoder>(matrix, strip.index, tile) + lane, lane, octets);
#pragma unroll
    for (int i = 0; i < kTileUnits && Decoder::kScaled; ++i) {
      ParamPair params = LaneParams<Decoder>(matrix, strip.index, tile * kTileUnits + i, lane);
      if constexpr (kInBytes<Decoder>) {
        const float* gains = matrix.gains + strip.index * kStripRows + lane / 4;
        params.Amplify({gains[0], gains[kHalfStrip]});
      }
      params.Narrow().Apply(octets[2 * i], octets[2 * i + 1]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint4* to = upper_row + row * kHalfStrip * row_quads + tile * kTileQuads;
      const uint4 first = octets[row];
      const uint4 second = octets[2 + row];
      if constexpr (kInBytes<Decoder>) {
        *to = {ToBytes<kType>(first.x, first.y), ToBytes<kType>(first.z, first.w),
               ToBytes<kType>(second.x, second.y), ToBytes<kType>(second.z, second.w)};
      } else {
        to[0] = first;
        to[4] = second;
      }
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
  const RowPair rows(gemm, slice.first_pair + pair, row, {});
  const int first = blockIdx.x * kEpilogueTokens;
  for (int token = first; token < min(first + kEpilogueTokens, gemm.tokens); ++token) {
    const float* sums = slice.sums + (int64_t{token} * slice.pairs + pair) * kPairRows + row;
    const auto sum = [&](int index) -> float {
      return gemm.choice.type == GemmType::kInt8 ? __float_as_int(sums[index]) : sums[index];
    };
    rows.Finish(gemm, token, {sum(0), sum(kStripRows)}, gemm.operands.scales[token]);
  }
}

}  // namespace

void LaunchDequantizeSlice(const Queue& queue, const Gemm& gemm, const CublasSlice& slice) {
  constexpr int kTilesForAWarp = 4;
  const dim3 grid(2 * slice.pairs, CeilDiv(gemm.tiles(), kDecodeWarps * kTilesForAWarp));
  const auto launch = [&]<typename Decoder>(Decoder) {
    DequantizeSlice<Decoder><<<grid, kDecodeThreads, 0, queue.stream>>>(gemm, slice);
  };
  if (gemm.choice.type != GemmType::k16Bit) return WithByteDecoder(gemm, launch);
  WithDecoder(gemm.format.codec, gemm.precision, launch);
}

void LaunchCublasEpilogue(const Queue& queue, const Gemm& gemm, const CublasSlice& slice) {
  const dim3 grid(CeilDiv(gemm.tokens, kEpilogueTokens),
                  CeilDiv(slice.pairs * kStripRows, kEpilogueThreads));
  CublasEpilogue<<<grid, kEpilogueThreads, 0, queue.stream>>>(gemm, slice);
}

}  // namespace bitsift::gpu
