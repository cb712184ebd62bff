// The codecs on the GPU. Every kernel that reads weights is written once, over a decoder with
//
//   Operand        __half or __nv_bfloat16, which holds the value of every code exactly
//   kBits          the width of a code
//   kScaled        whether the codec has scales
//   Place(i)       where code i of an octet is stored, counted in codes
//   Decode(words)  the values of an octet, in the order of its columns
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/packed_weights.h"
#include "kernels/cuda/ptx.cuh"

namespace bitsift::gpu {

template <int Bits, typename OperandType = __half>
struct BasicDecoder {
  using Operand = OperandType;
  static constexpr int kBits = Bits;
  static constexpr bool kScaled = Bits < 16;
  static constexpr int kOctetWords = kOctet * Bits / 32;
  static constexpr int kTileLoads = kLaneOctets * kOctetWords / 4;  // of 16 bytes, by each lane

  static constexpr int Place(int i) { return i; }
};

template <typename Operand>
struct PlainDecoder : BasicDecoder<16, Operand> {
  __device__ static uint4 Decode(const uint32_t* words) {
    return {words[0], words[1], words[2], words[3]};
  }
};

// The last bit of the f16 number 1024 is worth 1, so an integer that is written into its mantissa
// is added to it, and one subtraction finishes the conversion.
inline constexpr Pair kTwo1024s = 0x64006400;

struct Int4Decoder : BasicDecoder<4> {
  // Neighbours lie 16 bits apart, so that one mask takes out a pair.
  static constexpr int Place(int i) { return i / 2 + i % 2 * 4; }

  __device__ static uint4 Decode(const uint32_t* words) {
    const uint32_t shifted = words[0] >> 8;
    return {Low(words[0]), High(words[0]), Low(shifted), High(shifted)};
  }

 private:
  __device__ static Pair Low(uint32_t bits) {
    const Pair biased = MaskAndFill(bits, 0x000F000F, kTwo1024s);
    return AsPair(__hsub2(AsHalves(biased), AsHalves(kTwo1024s + 0x00080008)));
  }

  // Leaving the code four bits up saves a shift: (1024 + 16 code) / 16 - 72.
  __device__ static Pair High(uint32_t bits) {
    constexpr Pair kSixteenths = 0x2C002C00;
    constexpr Pair kMinus72s = 0xD480D480;
    const Pair biased = MaskAndFill(bits, 0x00F000F0, kTwo1024s);
    return AsPair(__hfma2(AsHalves(biased), AsHalves(kSixteenths), AsHalves(kMinus72s)));
  }
};

struct Int8Decoder : BasicDecoder<8> {
  __device__ static uint4 Decode(const uint32_t* words) {
    return {Two(words[0], 0x5150), Two(words[0], 0x5352), Two(words[1], 0x5150),
            Two(words[1], 0x5352)};
  }

 private:
  __device__ static Pair Two(uint32_t word, uint32_t selector) {
    const Pair biased = __byte_perm(word, kTwo1024s, selector);
    return AsPair(__hsub2(AsHalves(biased), AsHalves(kTwo1024s + 0x00800080)));
  }
};

struct Fp8Decoder : BasicDecoder<8> {
  __device__ static uint4 Decode(const uint32_t* words) {
    return {Two(words[0]), Two(words[0] >> 16), Two(words[1]), Two(words[1] >> 16)};
  }

 private:
  __device__ static Pair Two(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
    return AsPair(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
#else
    // As the low bits of an f16 exponent, the exponent is 8 too small, for subnormals as well.
    constexpr Pair kTwo256s = 0x5C005C00;
    const uint32_t high_bytes = __byte_perm(codes, 0, 0x1404);
    const Pair small = MaskAndFill(high_bytes >> 1, 0x3F803F80, high_bytes & 0x80008000);
    return AsPair(__hmul2(AsHalves(small), AsHalves(kTwo256s)));
#endif
  }
};

// Calls `visit` with the decoder of the codec's packed form.
template <typename Visitor>
void WithDecoder(Codec codec, Visitor visit) {
  switch (codec) {
    case Codec::kF32:
    case Codec::kF16: return visit(PlainDecoder<__half>());
    case Codec::kBf16: return visit(PlainDecoder<__nv_bfloat16>());
    case Codec::kInt8: return visit(Int8Decoder());
    case Codec::kInt4: return visit(Int4Decoder());
    case Codec::kFp8: return visit(Fp8Decoder());
  }
}

// The first 16 bytes of a tile, which belong to lane 0.
template <typename Decoder>
__device__ uint4* TileCodes(const PackedMatrix& matrix, int strip, int tile) {
  return matrix.codes + (int64_t{strip} * matrix.tiles + tile) * (Decoder::kTileLoads * kWarpSize);
}

// Decodes a lane's octets of a tile, given its first 16 bytes in global or shared memory.
template <typename Decoder>
__device__ void DecodeTile(const uint4* lane_codes, uint4 (&octets)[kLaneOctets]) {
  uint32_t words[Decoder::kTileLoads * 4];
#pragma unroll
  for (int i = 0; i < Decoder::kTileLoads; ++i) {
    const uint4 loaded = lane_codes[i * kWarpSize];
    words[4 * i] = loaded.x;
    words[4 * i + 1] = loaded.y;
    words[4 * i + 2] = loaded.z;
    words[4 * i + 3] = loaded.w;
  }
#pragma unroll
  for (int i = 0; i < kLaneOctets; ++i)
    octets[i] = Decoder::Decode(&words[i * Decoder::kOctetWords]);
}

__device__ inline uint32_t GroupOfUnit(uint32_t group_reciprocal, uint32_t unit) {
  return __umulhi(2 * unit, group_reciprocal);
}

// The scales of rows g and g + 8 of a strip, in a group.
__device__ inline Pair* GroupScales(const PackedMatrix& matrix, int strip, int group, int g) {
  return matrix.scales + (int64_t{strip} * matrix.groups + group) * kHalfStrip + g;
}

}  // namespace bitsift::gpu
