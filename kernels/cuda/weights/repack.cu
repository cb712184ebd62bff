// Reorders a QuantMatrix into a PackedMatrix, once, at load.

#include "kernels/cuda/device/tiles.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kRepackThreads = 256;

// A code of a row as the GPU keeps it. `narrowing` is 0, or what to multiply f32 weights by.
template <int Bits>
__device__ uint32_t SourceCode(const std::byte* row, int column, float narrowing) {
  if constexpr (Bits == 16) {
    if (narrowing == 0) return reinterpret_cast<const uint16_t*>(row)[column];
    return __half_as_ushort(
        __float2half_rn(reinterpret_cast<const float*>(row)[column] * narrowing));
  } else {
    const unsigned bit = column * Bits;
    auto bits = static_cast<uint32_t>(row[bit / 8]);
    if (bit % 8 + Bits > 8) bits |= static_cast<uint32_t>(row[bit / 8 + 1]) << 8;
    return bits >> bit % 8 & ((1 << Bits) - 1);
  }
}

// Writes one of a lane's codes, from bit `Low` on, a run of neighbouring bits at a time.
template <typename Decoder, int Low = 0>
__device__ void PlaceCode(uint32_t code, int index, uint32_t* words) {
  constexpr int kRun = [] {
    int run = 1;
    while (Low + run < Decoder::kBits &&
           Decoder::Place(0, Low + run) == Decoder::Place(0, Low) + run)
      ++run;
    return run;
  }();
  const int bit = Decoder::Place(index, Low);
  words[bit / 32] |= (code >> Low & ((1 << kRun) - 1)) << bit % 32;
  if constexpr (Low + kRun < Decoder::kBits) PlaceCode<Decoder, Low + kRun>(code, index, words);
}

// A block writes a strip, and a warp a tile at a time.
template <typename Decoder>
__global__ void RepackCodes(SourceRows source, PackedMatrix matrix, bool from_f32) {
  const int lane = threadIdx.x % kWarpSize;
  const int strip = source.first / kStripRows + blockIdx.x;
  for (int tile = threadIdx.x / kWarpSize; tile < matrix.tiles;
       tile += kRepackThreads / kWarpSize) {
    uint32_t words[Decoder::kBits] = {};
#pragma unroll
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      const int row = blockIdx.x * kStripRows + octet % 2 * kHalfStrip + lane / 4;
      if (row >= source.count) continue;
      const std::byte* codes = source.codes + row * source.row_bytes;
      const float narrowing = from_f32 ? 1 / matrix.factors[source.first + row] : 0;
      const int column = tile * kTileColumns + octet / 2 * kUnitColumns + lane % 4 * kOctet;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (column + i >= source.columns) continue;
        PlaceCode<Decoder>(SourceCode<Decoder::kBits>(codes, column + i, narrowing),
                           octet * kOctet + i, words);
      }
    }
    auto* tile_words = reinterpret_cast<uint32_t*>(TileCodes<Decoder>(matrix, strip, tile));
#pragma unroll
    for (int i = 0; i < Decoder::kBits; ++i)
      tile_words[WordIndex<Decoder::kBits>(lane, i)] = words[i];
  }
}

}  // namespace

void LaunchRepack(const Queue& queue, Codec codec, const SourceRows& source,
                  const PackedMatrix& matrix) {
  const int strips = CeilDiv(source.count, kStripRows);
  WithDecoder(codec, Precision::kFull, [&]<typename Decoder>(Decoder) {
    RepackCodes<Decoder>
        <<<strips, kRepackThreads, 0, queue.stream>>>(source, matrix, codec == Codec::kF32);
  });
}

}  // namespace bitsift::gpu
