// Kernels that write decoded weights to memory.

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/product.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// A thread decodes an octet of a chosen row, and reads the codes of no other.
template <typename Decoder>
__global__ void GatherRows(GatherRowsOp op, PackedMatrix table, int columns) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kOctet;
  if (column >= columns) return;
  const int row = op.indexes[blockIdx.x];
  const int strip = row / kStripRows;
  const int g = row % kHalfStrip;
  const int lower = row / kHalfStrip % 2;
  const int unit = column / kUnitColumns;

  const int lane = 4 * g + column / kOctet % 4;
  const int word = (unit % kTileUnits * 2 + lower) * Decoder::kOctetWords;
  const uint4* load =
      TileCodes<Decoder>(table, strip, unit / kTileUnits) + word / 4 * kWarpSize + lane;
  const uint4 octet = Decoder::Decode(reinterpret_cast<const uint32_t*>(load) + word % 4);
  float scale = 1;
  if constexpr (Decoder::kScaled) {
    const int group = GroupOfUnit(table.group_reciprocal, unit);
    const float2 scales = Widen<__half>(*GroupScales(table, strip, group, g));
    scale = lower != 0 ? scales.y : scales.x;
  }

  const float factor = table.factors[row];
  const Pair pairs[] = {octet.x, octet.y, octet.z, octet.w};
  float* output = op.output + int64_t{blockIdx.x} * columns + column;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (column + i >= columns) break;
    const float2 two = Widen<typename Decoder::Operand>(pairs[i / 2]);
    const float value = (i % 2 == 0 ? two.x : two.y) * scale * factor;
    output[i] = op.accumulate ? output[i] + value : value;
  }
}

__device__ uint4 Scale(uint4 octet, __half2 scale) {
  const auto times = [scale](Pair pair) { return AsPair(__hmul2(AsHalves(pair), scale)); };
  return {times(octet.x), times(octet.y), times(octet.z), times(octet.w)};
}

// A block decodes part of a strip, and a warp a tile at a time.
template <typename Decoder>
__global__ void DecodeSlice(const __grid_constant__ Product product, Slice slice) {
  const int lane = threadIdx.x % kWarpSize;
  const Strip strip = StripOf(product, slice.first_pair + blockIdx.x / 2, blockIdx.x % 2);
  const PackedMatrix& matrix = product.matrices[strip.matrix];
  const int64_t row_octets = matrix.tiles * (kTileColumns / kOctet);
  uint4* upper_row = reinterpret_cast<uint4*>(slice.weights) +
                     (blockIdx.x * kStripRows + lane / 4) * row_octets + lane % 4;

  for (int tile = blockIdx.y * kWarps + threadIdx.x / kWarpSize; tile < matrix.tiles;
       tile += gridDim.y * kWarps) {
    uint4 octets[kLaneOctets];
    DecodeTile<Decoder>(TileCodes<Decoder>(matrix, strip.index, tile) + lane, octets);
#pragma unroll
    for (int i = 0; i < kTileUnits; ++i) {
      const int unit = tile * kTileUnits + i;
      uint4 upper = octets[2 * i];
      uint4 lower = octets[2 * i + 1];
      if constexpr (Decoder::kScaled) {
        const int group = GroupOfUnit(matrix.group_reciprocal, unit);
        const __half2 scales = AsHalves(*GroupScales(matrix, strip.index, group, lane / 4));
        upper = Scale(upper, __low2half2(scales));
        lower = Scale(lower, __high2half2(scales));
      }
      upper_row[4 * unit] = upper;
      upper_row[4 * unit + kHalfStrip * row_octets] = lower;
    }
  }
}

}  // namespace

void LaunchGatherRows(const Queue& queue, const GatherRowsOp& op) {
  const int columns = op.table->columns();
  const dim3 grid(op.count, CeilDiv(columns, kThreads * kOctet));
  WithDecoder(op.table->format().codec, [&]<typename Decoder>(Decoder) {
    GatherRows<Decoder>
        <<<grid, kThreads, 0, queue.stream>>>(op, PackedWeights::Of(op.table), columns);
  });
}

void LaunchDecodeSlice(const Queue& queue, const Product& product, const Slice& slice) {
  constexpr int kTilesForAWarp = 4;
  const dim3 grid(2 * slice.pairs, CeilDiv(product.tiles(), kWarps * kTilesForAWarp));
  WithDecoder(product.format.codec, [&]<typename Decoder>(Decoder) {
    DecodeSlice<Decoder><<<grid, kThreads, 0, queue.stream>>>(product, slice);
  });
}

}  // namespace bitsift::gpu
