// The values of each codec, as the quantizer's vector code sees them. A grid gives
//
//   Round      the nearest values
//   Encode     their codes
//   kTargets   the candidates: where a group's largest weight should land. One beyond the grid's
//              end clips that weight, for finer steps among the rest.
//   kTop       only if it must never clip: its largest value. The scale is then not fitted further.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/quant/codec.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::grids {

// Every 64-bit processor has vectors of this size, so one copy of the code serves all.
inline constexpr int kLanes = 4;
using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;

inline Floats Splat(float value) { return value - Floats{}; }
inline Floats Max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats Min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats Clamp(Floats x, float low, float high) {
  return Min(Max(x, Splat(low)), Splat(high));
}
inline Ints Truncate(Floats x) { return __builtin_convertvector(x, Ints); }

// Adding and subtracting this rounds a small float to an integer.
inline constexpr float kRounder = 0x1.8p23F;

constexpr std::array<Floats, 2> Spaced(float first, float step) {
  return {first + step * Floats{0, 1, 2, 3}, first + step * Floats{4, 5, 6, 7}};
}

template <int Bits>
struct Integer {
  static constexpr int kBits = Bits;
  static constexpr float kZero = 1 << (Bits - 1);
  // The negative end, which is one step longer.
  static constexpr std::array kTargets = Spaced(1 - kZero, -0.25F);

  static Floats Round(Floats x) { return Clamp(x, -kZero, kZero - 1) + kRounder - kRounder; }
  static Ints Encode(Floats x) { return Truncate(Round(x) + kZero); }
};

// The scale is chosen for the upper plane, whose error is sixteen times the other's. It must never
// clip, which would cost the full codes most of their precision.
struct Int4Plus4 {
  static constexpr int kBits = 8;
  static constexpr float kZero = kInt4Plus4Zero;
  static constexpr float kTop = 255 - kZero;
  static constexpr std::array kTargets = Spaced(1 - kZero, 3.25F);

  static Ints Encode(Floats x) {
    return Truncate(Clamp(x, -kZero, kTop) + kRounder - kRounder + kZero);
  }

  static Floats Round(Floats x) {
    const Floats upper = Clamp(x / kCoarseStep + kCoarseZero, 0, 15) + kRounder - kRounder;
    return (upper - kCoarseZero) * kCoarseStep;
  }
};

// The same codes, with the scale that suits both planes together.
struct Int4Plus4Full : Int4Plus4 {
  static constexpr std::array kTargets = Spaced(-kZero, 0.5F);

  static Floats Round(Floats x) { return Clamp(x, -kZero, kTop) + kRounder - kRounder; }
};

// The targets step down through the top octave from `Top` fourteenths of the largest value.
template <int ExponentBits, int MantissaBits, int Largest, int Top = 14>
struct Float {
  using Type = Minifloat<ExponentBits, MantissaBits>;
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr std::array kTargets = Spaced(Largest * Top / 14.0F, Largest / -14.0F);

  static Floats Round(Floats x) {
    const Floats bounded = Clamp(x, -Largest, Largest);
    const Floats octave = Max(Floats(Ints(bounded) & 0x7F800000), Splat(Type::kSmallestNormal));
    const Floats rounder = octave * (kRounder / (1 << MantissaBits));
    return bounded + rounder - rounder;
  }

  static Ints Encode(Floats x) {
    const Floats rounded = Round(x);
    const auto magnitude = Floats(Ints(rounded) & 0x7FFFFFFF);
    const Ints normal = (Ints(magnitude) - int32_t{Type::kRebias}) >> Type::kShift;
    const Ints subnormal =
        Truncate(Min(magnitude, Splat(Type::kSmallestNormal)) / Type::kSubnormalStep);
    return (magnitude < Type::kSmallestNormal ? subnormal : normal) |
           ((rounded < 0) & int32_t{Type::kSign});
  }
};

// The targets lie around the value `End`, which is on the side that has more values.
template <const auto& Values, int End>
struct Table {
  static constexpr int kBits = std::countr_zero(Values.size());
  static constexpr std::array kTargets = Spaced(1.15F * End, -0.045F * End);
  static constexpr std::array kAscending = AscendingCodes(Values);

  static Ints Encode(Floats x) {
    Ints rank{};
#pragma GCC unroll 15
    for (int i = 0; i < (1 << kBits) - 1; ++i)
      rank -= x > (Values[kAscending[i]] + Values[kAscending[i + 1]]) / 2;
    return Ints{kAscending[rank[0]], kAscending[rank[1]], kAscending[rank[2]], kAscending[rank[3]]};
  }

  static Floats Round(Floats x) {
    const Ints code = Encode(x);
    return Floats{Values[code[0]], Values[code[1]], Values[code[2]], Values[code[3]]};
  }
};

// Returns use.operator()<Grid>() for the codec's grid, or `otherwise` if it is not quantized.
template <typename Result>
Result WithGrid(Codec codec, const auto& use, Result otherwise) {
  switch (codec) {
    case Codec::kInt2: return use.template operator()<Integer<2>>();
    case Codec::kInt3: return use.template operator()<Integer<3>>();
    case Codec::kInt4: return use.template operator()<Integer<4>>();
    case Codec::kInt5: return use.template operator()<Integer<5>>();
    case Codec::kInt6: return use.template operator()<Integer<6>>();
    case Codec::kInt8: return use.template operator()<Integer<8>>();
    case Codec::kInt4Plus4: return use.template operator()<Int4Plus4>();
    case Codec::kNf4: return use.template operator()<Table<kNf4Values, 1>>();
    case Codec::kIq4: return use.template operator()<Table<kIq4Values, -127>>();
    case Codec::kIq2: return use.template operator()<Table<kIq2Values, -61>>();
    case Codec::kBnbFp4: return use.template operator()<Table<kBnbFp4Values, 1>>();
    case Codec::kFp4: return use.template operator()<Float<2, 1, 6, 16>>();
    case Codec::kFp6: return use.template operator()<Float<3, 2, 28>>();
    case Codec::kFp8: return use.template operator()<Float<4, 3, 448>>();
    case Codec::kFp8E5m2: return use.template operator()<Float<5, 2, 57344>>();
    case Codec::kFp12: return use.template operator()<Float<4, 7, 510>>();
    case Codec::kF32:
    case Codec::kF16:
    case Codec::kBf16: break;
  }
  return otherwise;
}

}  // namespace bitsift::grids
