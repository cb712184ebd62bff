// The codecs on the GPU. Every kernel that reads weights is written once, over a decoder with
//
//   Operand                __half or __nv_bfloat16
//   kBits                  the bits of a code that it reads: a lane's words of a tile
//   kStoredBits            those that a tile holds
//   kScaled                whether the codec has scales
//   Place(code, bit)       where a bit of one of a lane's 32 codes is, among the bits of its words
//   Decode(words, octet)   the values of an octet as operands, in the order of its columns
//   Exact(words, code)     one value as a float, where an operand cannot hold it
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/weights/packed_weights.h"

namespace bitsift::gpu {

// Codes lie whole, one after another.
template <int Bits, typename OperandType = __half>
struct BasicDecoder {
  using Operand = OperandType;
  static constexpr int kBits = Bits;
  static constexpr int kStoredBits = Bits;
  static constexpr bool kScaled = Bits < 16;

  static constexpr int Place(int code, int bit) { return code * Bits + bit; }
};

template <typename Operand>
struct PlainDecoder : BasicDecoder<16, Operand> {
  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    return {words[4 * octet], words[4 * octet + 1], words[4 * octet + 2], words[4 * octet + 3]};
  }
};

// Codes are cut into planes, whose widths are the binary digits of their own, the widest for the
// low bits. In a plane, neighbours lie 16 bits apart, so that one mask takes out a pair.
template <typename Decoder, int Bits>
struct PlanarDecoder : BasicDecoder<Bits> {
  static constexpr int WidthFrom(int low) {
    return Bits - low >= 8 ? 8 : Bits - low >= 4 ? 4 : Bits - low >= 2 ? 2 : 1;
  }

  static constexpr int Place(int code, int bit) {
    int low = 0;
    while (bit >= low + WidthFrom(low)) low += WidthFrom(low);
    const int place = code / 2 * WidthFrom(low);
    return (low + place / 16) * 32 + code % 2 * 16 + place % 16 + bit - low;
  }

  // `fill`, with the codes of a pair written into its halves from bit `To` on.
  template <int To, int Low = 0>
  __device__ static Pair Codes(const uint32_t* words, int pair, Pair fill) {
    constexpr int kWidth = WidthFrom(Low);
    const uint32_t word = words[Low + pair * kWidth / 16];
    const int up = To + Low - pair * kWidth % 16;
    const Pair codes = MaskAndFill(up >= 0 ? word << up : word >> -up,
                                   (((1 << kWidth) - 1) << (To + Low)) * 0x10001U, fill);
    if constexpr (Low + kWidth < Bits) return Codes<To, Low + kWidth>(words, pair, codes);
    return codes;
  }

  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    return {Decoder::Two(words, 4 * octet), Decoder::Two(words, 4 * octet + 1),
            Decoder::Two(words, 4 * octet + 2), Decoder::Two(words, 4 * octet + 3)};
  }
};

// The last bit of the f16 number 1024 is worth 1, so an integer that is written into its mantissa
// is added to it, and one subtraction finishes the conversion.
inline constexpr Pair kTwo1024s = 0x64006400;

__device__ inline Pair Subtract(Pair a, Pair b) {
  return AsPair(__hsub2(AsHalves(a), AsHalves(b)));
}
__device__ inline Pair Multiply(Pair a, Pair b) {
  return AsPair(__hmul2(AsHalves(a), AsHalves(b)));
}
__device__ inline Pair MultiplyAdd(Pair a, Pair b, Pair c) {
  return AsPair(__hfma2(AsHalves(a), AsHalves(b), AsHalves(c)));
}

__device__ inline uint4 Multiply(uint4 octet, Pair b) {
  return {Multiply(octet.x, b), Multiply(octet.y, b), Multiply(octet.z, b), Multiply(octet.w, b)};
}

template <int Bits>
struct IntegerDecoder : PlanarDecoder<IntegerDecoder<Bits>, Bits> {
  __device__ static Pair Two(const uint32_t* words, int pair) {
    return Subtract(IntegerDecoder::template Codes<0>(words, pair, kTwo1024s),
                    kTwo1024s + (0x10001 << (Bits - 1)));
  }
};

struct Int4Decoder : PlanarDecoder<Int4Decoder, 4> {
  // The codes of a pair minus a zero point, of which `biased_zero` has 1024 more in both halves.
  __device__ static Pair Two(const uint32_t* words, int pair, Pair biased_zero) {
    if (pair % 2 == 0) return Subtract(Codes<0>(words, pair, kTwo1024s), biased_zero);
    // Leaving the code four bits up saves a shift: (1024 + 16 code) / 16 - (64 + zero).
    constexpr Pair kTwo960s = 0x63806380;
    return FromSixteenths(words, pair, Subtract(kTwo960s, biased_zero));
  }

  __device__ static Pair Two(const uint32_t* words, int pair) {
    constexpr Pair kMinus72s = 0xD480D480;
    return pair % 2 == 0 ? IntegerDecoder<4>::Two(words, pair)
                         : FromSixteenths(words, pair, kMinus72s);
  }

 private:
  __device__ static Pair FromSixteenths(const uint32_t* words, int pair, Pair addend) {
    constexpr Pair kSixteenths = 0x2C002C00;
    return MultiplyAdd(Codes<4>(words, pair, kTwo1024s), kSixteenths, addend);
  }
};

// A tile of int4+4 holds its upper plane, and then its lower one.
struct BothPlanesDecoder : PlanarDecoder<BothPlanesDecoder, 8> {
  static constexpr int Place(int code, int bit) {
    return (bit < 4 ? 128 : 0) + Int4Decoder::Place(code, bit % 4);
  }

  __device__ static Pair Two(const uint32_t* words, int pair) {
    const Pair upper = Int4Decoder::Codes<4>(words, pair, kTwo1024s);
    return Subtract(Int4Decoder::Codes<0>(words + 4, pair, upper),
                    kTwo1024s + kInt4Plus4Zero * 0x10001);
  }
};

struct UpperPlaneDecoder : PlanarDecoder<UpperPlaneDecoder, 4> {
  static constexpr int kStoredBits = 8;

  // The last bit of 512 is worth a half: (512 + 16 code) - 640.5.
  __device__ static Pair Two(const uint32_t* words, int pair) {
    constexpr Pair kTwo512s = 0x60006000;
    constexpr auto kHalves = static_cast<Pair>(2 * kCoarseStep * kCoarseZero);
    return Subtract(Codes<5>(words, pair, kTwo512s), kTwo512s + kHalves * 0x10001);
  }
};

// As the low bits of an f16's exponent, a code's is too small by a constant, for subnormals as
// well.
template <int ExponentBits, int MantissaBits>
struct FloatDecoder
    : PlanarDecoder<FloatDecoder<ExponentBits, MantissaBits>, 1 + ExponentBits + MantissaBits> {
  __device__ static Pair Two(const uint32_t* words, int pair) {
    const Pair codes = FloatDecoder::template Codes<10 - MantissaBits>(words, pair, 0);
    if constexpr (ExponentBits == 5) return codes;
    constexpr Pair kMagnitudes = ((1 << (10 + ExponentBits)) - 1) * 0x10001U;
    constexpr Pair kRebias = ((31 - (1 << (ExponentBits - 1))) << 10) * 0x10001U;
    return Multiply(MaskAndFill(codes << (5 - ExponentBits), 0x80008000, codes & kMagnitudes),
                    kRebias);
  }
};

// E2M1, laid out so that a mask alone makes an f16 of a code. A byte holds one code where the high
// byte of an f16 has its sign and magnitude, in bit 7 and bits 1 to 3, and another in the rest.
struct Fp4Decoder : BasicDecoder<4> {
  // What the values of Tiny are too small by.
  static constexpr float kShortfall = 0x1p14f;

  static constexpr int Place(int code, int bit) {
    const int pair = code % kOctet / 2;
    const int byte = code % 2 * 2 + 1 - pair % 2;
    const int in_byte = pair < 2 ? (bit < 3 ? 1 + bit : 7) : (bit < 3 ? 4 + bit : 0);
    return code / kOctet * 32 + byte * 8 + in_byte;
  }

  __device__ static uint4 Tiny(const uint32_t* words, int octet) {
    constexpr uint32_t kCodes = 0x8E008E00;
    const uint32_t first = words[octet];
    const uint32_t second = SelectBits(first << 7, first >> 3, 0x80808080);
    return {first & kCodes, first << 8 & kCodes, second & kCodes, second << 8 & kCodes};
  }

  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    constexpr Pair kShortfalls = 0x74007400;
    return Multiply(Tiny(words, octet), kShortfalls);
  }
};

struct Int8Decoder : BasicDecoder<8> {
  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    words += 2 * octet;
    return {Two(words[0], 0x5150), Two(words[0], 0x5352), Two(words[1], 0x5150),
            Two(words[1], 0x5352)};
  }

 private:
  __device__ static Pair Two(uint32_t word, uint32_t selector) {
    return Subtract(__byte_perm(word, kTwo1024s, selector), kTwo1024s + 0x00800080);
  }
};

struct Fp8Decoder : BasicDecoder<8> {
  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    words += 2 * octet;
    return {Two(words[0]), Two(words[0] >> 16), Two(words[1]), Two(words[1] >> 16)};
  }

  __device__ static Pair Two(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
    return AsPair(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
#else
    // As in FloatDecoder.
    constexpr Pair kTwo256s = 0x5C005C00;
    const uint32_t high_bytes = __byte_perm(codes, 0, 0x1404);
    return Multiply(MaskAndFill(high_bytes >> 1, 0x3F803F80, high_bytes & 0x80008000), kTwo256s);
#endif
  }
};

// The table lives in registers, as the low and the high bytes of its values in f16. A nibble of a
// byte permutation's selector is then a code.
template <Codec Table>
struct TableDecoder : BasicDecoder<4> {
  static constexpr std::array<float, 16> kTable = Table == Codec::kNf4   ? kNf4Values
                                                  : Table == Codec::kIq4 ? kIq4Values
                                                                         : kBnbFp4Values;

  __device__ static uint4 Decode(const uint32_t* words, int octet) {
    const uint2 first = Four(words[octet]);
    const uint2 second = Four(words[octet] >> 16);
    return {first.x, first.y, second.x, second.y};
  }

  __device__ static float Exact(const uint32_t* words, int code) {
    static constexpr std::array<float, 16> kValues = kTable;
    return kValues[words[code / kOctet] >> code % kOctet * 4 & 15];
  }

 private:
  // One byte of each of four neighbouring values, none of which is subnormal in f16.
  static constexpr uint32_t TableWord(std::array<float, 16> values, int first, int byte) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const auto bits = __builtin_bit_cast(uint32_t, values[first + i]);
      const uint32_t magnitude = bits & 0x7FFFFFFF;
      const uint32_t half =
          magnitude == 0 ? 0 : (bits >> 16 & 0x8000) | (magnitude - (112 << 23) + 0x1000) >> 13;
      word |= (half >> 8 * byte & 0xFF) << 8 * i;
    }
    return word;
  }

  template <int First, int Byte>
  static constexpr uint32_t kTableWord = TableWord(kTable, First, Byte);

  template <int Byte>
  __device__ static uint32_t Bytes(uint32_t codes) {
    return __byte_perm(__byte_perm(kTableWord<0, Byte>, kTableWord<4, Byte>, codes & 0x7777),
                       __byte_perm(kTableWord<8, Byte>, kTableWord<12, Byte>, codes & 0x7777),
                       MaskAndFill(codes >> 1, 0x4444, 0x3210));
  }

  __device__ static uint2 Four(uint32_t codes) {
    const uint32_t low = Bytes<0>(codes);
    const uint32_t high = Bytes<1>(codes);
    return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  }
};

// Eight bytes in registers are the table, with a bias that makes the first the high byte of 1024 in
// f16. So a selector of two codes and two zeros gives a pair of 1024 + bias + value.
struct Iq2Decoder : PlanarDecoder<Iq2Decoder, 3> {
  static constexpr int kBias = int{kTwo1024s >> 24} - static_cast<int>(kIq2Values[0]);
  static constexpr uint64_t kTable = [] {
    uint64_t bytes = 0;
    for (int code = 0; code < 8; ++code)
      bytes |= static_cast<uint64_t>(kIq2Values[code] + kBias) << 8 * code;
    return bytes;
  }();

  __device__ static Pair Two(const uint32_t* words, int pair) {
    const uint32_t selector = __byte_perm(Codes<0>(words, pair, 0), 0, 0x4420);
    return Subtract(
        __byte_perm(static_cast<uint32_t>(kTable), static_cast<uint32_t>(kTable >> 32), selector),
        kTwo1024s + kBias * 0x10001);
  }
};

// Calls `visit` with the decoder of the codec's packed form.
template <typename Visitor>
constexpr void WithDecoder(Codec codec, Precision precision, Visitor visit) {
  switch (codec) {
    case Codec::kF32:
    case Codec::kF16: return visit(PlainDecoder<__half>());
    case Codec::kBf16: return visit(PlainDecoder<__nv_bfloat16>());
    case Codec::kInt2: return visit(IntegerDecoder<2>());
    case Codec::kInt3: return visit(IntegerDecoder<3>());
    case Codec::kInt4: return visit(Int4Decoder());
    case Codec::kInt5: return visit(IntegerDecoder<5>());
    case Codec::kInt6: return visit(IntegerDecoder<6>());
    case Codec::kInt8: return visit(Int8Decoder());
    case Codec::kInt4Plus4:
      return precision == Precision::kCoarse ? visit(UpperPlaneDecoder())
                                             : visit(BothPlanesDecoder());
    case Codec::kNf4: return visit(TableDecoder<Codec::kNf4>());
    case Codec::kIq2: return visit(Iq2Decoder());
    case Codec::kIq4: return visit(TableDecoder<Codec::kIq4>());
    case Codec::kBnbFp4: return visit(TableDecoder<Codec::kBnbFp4>());
    case Codec::kFp4: return visit(Fp4Decoder());
    case Codec::kFp6: return visit(FloatDecoder<3, 2>());
    case Codec::kFp8: return visit(Fp8Decoder());
    case Codec::kFp8E5m2: return visit(FloatDecoder<5, 2>());
    case Codec::kFp12: return visit(FloatDecoder<4, 7>());
  }
}

}  // namespace bitsift::gpu
