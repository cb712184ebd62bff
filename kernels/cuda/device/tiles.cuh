// Finding and decoding the tiles of a PackedMatrix.
#pragma once

#include "kernels/cuda/device/quant_params.cuh"

namespace bitsift::gpu {

// The 16-byte pieces that one bit of each of a tile's codes fills.
inline constexpr int kQuadsForABit = kWarpSize / 4;

template <typename Decoder>
__device__ uint4* TileCodes(const PackedMatrix& matrix, int strip, int tile) {
  return matrix.codes +
         (int64_t{strip} * matrix.tiles + tile) * (Decoder::kStoredBits * kQuadsForABit);
}

// Where one of a lane's words is among those of a tile. Lanes take turns with four words at a time
// while there are so many, then with two, then with one, so that every load is aligned.
template <int Bits>
constexpr int WordIndex(int lane, int word) {
  const int run = word < Bits / 4 * 4 ? 4 : word < Bits / 2 * 2 ? 2 : 1;
  return word / run * run * kWarpSize + lane * run + word % run;
}

// A lane's words of a tile in global or shared memory, given the address of its first four, which
// may be past the end if it has fewer.
template <int Bits>
struct LaneWords {
  __device__ LaneWords(const uint4* lane_codes, int lane) {
#pragma unroll
    for (int i = 0; i + 4 <= Bits; i += 4) {
      const uint4 four = lane_codes[i * kQuadsForABit];
      words[i] = four.x;
      words[i + 1] = four.y;
      words[i + 2] = four.z;
      words[i + 3] = four.w;
    }
    const auto* tile = reinterpret_cast<const uint32_t*>(lane_codes - lane);
    if constexpr (Bits % 4 >= 2) {
      const uint2 two = *reinterpret_cast<const uint2*>(tile + WordIndex<Bits>(lane, Bits / 4 * 4));
      words[Bits / 4 * 4] = two.x;
      words[Bits / 4 * 4 + 1] = two.y;
    }
    if constexpr (Bits % 2 == 1) words[Bits - 1] = tile[WordIndex<Bits>(lane, Bits - 1)];
  }

  uint32_t words[Bits];
};

template <typename Decoder>
__device__ void DecodeTile(const uint4* lane_codes, int lane, uint4 (&octets)[kLaneOctets]) {
  const LaneWords<Decoder::kBits> loaded(lane_codes, lane);
#pragma unroll
  for (int i = 0; i < kLaneOctets; ++i) octets[i] = Decoder::Decode(loaded.words, i);
}

// Calls visit(column, weights) for the two octets of a row in a tile that lane `t` of its four has.
// The weights are those of QuantMatrix::DecodeRow before its input map, bit for bit.
template <typename Decoder, typename Visitor>
__device__ void VisitRowOctets(const PackedMatrix& matrix, int row, int tile, int t,
                               Visitor visit) {
  const int strip = row / kStripRows;
  const int lane = row % kHalfStrip * 4 + t;
  const bool lower = row / kHalfStrip % 2 != 0;
  const LaneWords<Decoder::kBits> loaded(TileCodes<Decoder>(matrix, strip, tile) + lane, lane);
  const float factor = matrix.factors[row];
#pragma unroll
  for (int unit = 0; unit < kTileUnits; ++unit) {
    float weights[kOctet];
    if constexpr (requires { Decoder::Exact; }) {
      const uint32_t word = lower ? loaded.words[2 * unit + 1] : loaded.words[2 * unit];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) weights[i] = Decoder::Exact(&word, i);
    } else {
      const uint4 octet = lower ? Decoder::Decode(loaded.words, 2 * unit + 1)
                                : Decoder::Decode(loaded.words, 2 * unit);
      const Pair pairs[] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float2 two = Widen<typename Decoder::Operand>(pairs[i / 2]);
        weights[i] = i % 2 == 0 ? two.x : two.y;
      }
    }
    if constexpr (Decoder::kScaled) {
      const ParamPair params = LaneParams<Decoder>(matrix, strip, tile * kTileUnits + unit, lane);
#pragma unroll
      for (float& weight : weights) weight = params.Apply(weight, lower);
    }
#pragma unroll
    for (float& weight : weights) weight = __fmul_rn(weight, factor);
    visit(tile * kTileColumns + unit * kUnitColumns + t * kOctet, weights);
  }
}

}  // namespace bitsift::gpu
