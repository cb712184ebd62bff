// Reorders a QuantMatrix into a PackedMatrix, once, at load.

#include "kernels/cuda/decoders.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 256;

// A code of a row as the GPU keeps it. `narrowing` is 0, or what to multiply f32 weights by.
template <int Bits>
__device__ uint32_t SourceCode(const std::byte* row, int column, float narrowing) {
  if constexpr (Bits == 16) {
    if (narrowing == 0) return reinterpret_cast<const uint16_t*>(row)[column];
    return __half_as_ushort(
        __float2half_rn(reinterpret_cast<const float*>(row)[column] * narrowing));
  } else {
    static_assert(8 % Bits == 0);
    const unsigned bit = column * Bits;
    return static_cast<uint32_t>(row[bit / 8]) >> bit % 8 & ((1 << Bits) - 1);
  }
}

// A block writes a strip, and a warp a tile at a time.
template <typename Decoder>
__global__ void RepackCodes(SourceRows source, PackedMatrix matrix, bool from_f32) {
  const int lane = threadIdx.x % kWarpSize;
  const int strip = source.first / kStripRows + blockIdx.x;
  for (int tile = threadIdx.x / kWarpSize; tile < matrix.tiles; tile += kThreads / kWarpSize) {
    uint32_t words[Decoder::kTileLoads * 4] = {};
#pragma unroll
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      const int row = blockIdx.x * kStripRows + octet % 2 * kHalfStrip + lane / 4;
      if (row >= source.count) continue;
      const std::byte* codes = source.codes + row * source.row_bytes;
      const float narrowing = from_f32 ? 1 / matrix.factors[source.first + row] : 0;
      const int column = tile * kTileColumns + octet / 2 * kUnitColumns + lane % 4 * kOctet;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const int bit = (octet * kOctet + Decoder::Place(i)) * Decoder::kBits;
        if (column + i >= source.columns) continue;
        words[bit / 32] |= SourceCode<Decoder::kBits>(codes, column + i, narrowing) << bit % 32;
      }
    }
#pragma unroll
    for (int i = 0; i < Decoder::kTileLoads; ++i) {
      TileCodes<Decoder>(matrix, strip, tile)[i * kWarpSize + lane] = {
          words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }
}

// A block writes the scales of a strip.
__global__ void RepackScales(SourceRows source, PackedMatrix matrix) {
  const int g = threadIdx.x % kHalfStrip;
  const int row = blockIdx.x * kStripRows + g;
  for (int group = threadIdx.x / kHalfStrip; group < matrix.groups;
       group += kThreads / kHalfStrip) {
    const auto scale = [&](int64_t of_row) -> uint32_t {
      const bool present = of_row < source.count && group < source.groups;
      return present ? source.scales[of_row * source.groups + group] : 0;
    };
    *GroupScales(matrix, source.first / kStripRows + blockIdx.x, group, g) =
        scale(row) | scale(row + kHalfStrip) << 16;
  }
}

}  // namespace

void LaunchRepack(const Queue& queue, Codec codec, const SourceRows& source,
                  const PackedMatrix& matrix) {
  const int strips = CeilDiv(source.count, kStripRows);
  WithDecoder(codec, [&]<typename Decoder>(Decoder) {
    RepackCodes<Decoder>
        <<<strips, kThreads, 0, queue.stream>>>(source, matrix, codec == Codec::kF32);
  });
  if (matrix.scales != nullptr) RepackScales<<<strips, kThreads, 0, queue.stream>>>(source, matrix);
}

}  // namespace bitsift::gpu
