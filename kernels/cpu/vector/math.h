// Functions of vectors, and of arrays of any length.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/cpu/vector/simd.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <typename Vector>
Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

inline Ints LaneIndexes() {
  Ints indexes;
  for (int i = 0; i < kLanes; ++i) indexes[i] = i;
  return indexes;
}

template <int Distance, typename Vector, int... Lane>
Vector SwapLanes(Vector values, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
}

template <int Distance = kLanes / 2, typename Vector>
auto Reduce(Vector values, const auto& combine) {
  if constexpr (Distance == 0) {
    return values[0];
  } else {
    const Vector swapped = SwapLanes<Distance>(values, std::make_integer_sequence<int, kLanes>());
    return Reduce<Distance / 2>(combine(values, swapped), combine);
  }
}

template <typename Vector>
auto SumOfLanes(Vector values) {
  return Reduce(values, [](Vector a, Vector b) { return a + b; });
}

template <typename Vector>
auto MaxOfLanes(Vector values) {
  return Reduce(values, [](Vector a, Vector b) { return Max(a, b); });
}

// Reads `count` floats if that is less than a vector, and gives the other lanes `rest`.
inline Floats LoadUpTo(const float* from, int64_t count, float rest = 0) {
  if (count >= kLanes) [[likely]]
    return Load(from);
  Floats values = Splat(rest);
  for (int i = 0; i < count; ++i) values[i] = from[i];
  return values;
}

inline void StoreUpTo(Floats values, float* to, int64_t count) {
  if (count >= kLanes) [[likely]]
    return Store(values, to);
  for (int i = 0; i < count; ++i) to[i] = values[i];
}

// Adding this rounds a small float to an integer, which the low bits of the sum then hold.
inline constexpr float kRounder = 0x1.8p23F;

// Within about one unit in the last place. Exactly 1 at 0, and 0 where it would be subnormal.
inline Floats Exp(Floats x) {
  const Floats bounded = x > 88.0F ? Splat(88.0F) : x;
  const Floats shifted = MulAdd(bounded, Splat(1.44269504F), Splat(kRounder));
  const Floats power = shifted - kRounder;
  // ln 2 in two parts, the first short enough that its product is exact.
  Floats rest = MulAdd(power, Splat(-0.693359375F), bounded);
  rest = MulAdd(power, Splat(2.12194440e-4F), rest);
  Floats series = Splat(1.0F / 5040);
#pragma GCC unroll 7
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = MulAdd(series, rest, Splat(term));
  }
  const auto two_to_power = Floats(((Ints(shifted) + 127) & 0xFF) << 23);
  return x < -87.0F ? Floats{} : series * two_to_power;
}

inline Floats Abs(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

inline Floats Sigmoid(Floats x) { return 1 / (1 + Exp(-x)); }
inline Floats Silu(Floats x) { return x / (1 + Exp(-x)); }

// ln(1 + e^x). With y = e^-|x|, ln(1 + y) is 2 artanh(z), where z = y / (2 + y) is at most 1/3.
inline Floats Softplus(Floats x) {
  const Floats y = Exp(-Abs(x));
  const Floats z = y / (2 + y);
  Floats series = Splat(2.0F / 15);
#pragma GCC unroll 7
  for (const float term : {2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F}) {
    series = MulAdd(series, z * z, Splat(term));
  }
  return MulAdd(series, z, Max(x, Floats{}));
}

// cap * tanh(x / cap), for finite x.
inline Floats Capped(Floats x, float cap) {
  const Floats ratio = Abs(x) / cap;
  const Floats fade = Exp(-2 * ratio);
  const Floats far = cap * (1 - fade) / (1 + fade);
  // Near 0 that difference has few digits left, and Taylor's series needs few terms.
  Floats series = Splat(62.0F / 2835);
#pragma GCC unroll 4
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = MulAdd(series, ratio * ratio, Splat(term));
  }
  return ratio < 0.25F ? x * series : x < 0 ? -far : far;
}

// The normal distribution's integral up to x, within 1e-7: Abramowitz and Stegun's 7.1.26.
inline Floats NormalIntegral(Floats x) {
  const Floats t = 1 / MulAdd(Abs(x), Splat(0.23164189F), Splat(1.0F));
  Floats series = Splat(1.061405429F);
#pragma GCC unroll 4
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = MulAdd(series, t, Splat(term));
  }
  const Floats tail = 0.5F * t * series * Exp(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

inline Floats Activate(Activation activation, Floats x) {
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  constexpr float kGeluLinear = 2 * 0.7978845608F;
  constexpr float kGeluCubic = kGeluLinear * 0.044715F;
  switch (activation) {
    case Activation::kSilu: return Silu(x);
    case Activation::kGeluTanh: return x / (1 + Exp(-x * (kGeluLinear + kGeluCubic * x * x)));
    case Activation::kGelu: return x * NormalIntegral(x);
    case Activation::kReluSquared: return x < 0 ? Floats{} : x * x;
    case Activation::kClampedSwiglu:
      x = x > kSwigluLimit ? Splat(kSwigluLimit) : x;
      return x / (1 + Exp(-kSwigluAlpha * x));
    case Activation::kNone: break;
  }
  return x;
}

// `to` may be `from`.
inline void Normalize(const Norm& norm, const float* from, int64_t width, float* to) {
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    Floats sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += LoadUpTo(from + i, width - i);
    mean = SumOfLanes(sums) / width;
  }
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats centered = LoadUpTo(from + i, width - i, mean) - mean;
    squares = MulAdd(centered, centered, squares);
  }
  const float factor = 1 / __builtin_sqrtf(SumOfLanes(squares) / width + norm.epsilon);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats values =
        (LoadUpTo(from + i, width - i) - mean) * factor * LoadUpTo(norm.weight + i, width - i);
    if (norm.bias != nullptr) values += LoadUpTo(norm.bias + i, width - i);
    StoreUpTo(values, to + i, width - i);
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
