// Pages on their way from the cache to the tensor cores, through shared memory.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/device/decoders.cuh"

namespace bitsift::gpu {

// A block has 99 KB on sm_86 and sm_89, some of which its kernel declares itself.
inline constexpr int kMostAttentionSharedBytes = 97 << 10;

enum class PageSide { kKeys, kValues };

// The keys or the values of a head in a page: one of their `Slices` slices, each of `Units`. They
// keep the cache's order, which is that of the tensor cores' operands. One warp fetches them.
template <int Units, int Slices, typename Element>
class alignas(16) StagedSide {
 public:
  static constexpr bool kScaled = sizeof(Element) == 1;
  static constexpr int kOctets = 2 * Units;  // of a lane
  using Stored = std::conditional_t<kScaled, uint2, uint4>;

  // Starts the copies. For kNoPage, they read nothing and give zeros.
  __device__ void Fetch(const AttentionOp& op, int page, int kv_head, PageSide side, int slice) {
    constexpr int kElements = kPageTokens * Units * kHeadUnit;
    const auto* head =
        PageKeys<const Element>(op, Slices * Units * kHeadUnit, max(page, 0), kv_head);
    const int before = side == PageSide::kValues ? 1 : 0;
    const int bytes = page == kNoPage ? 0 : 16;
    const auto* from =
        reinterpret_cast<const uint4*>(head + (before * Slices + slice) * kElements) + threadIdx.x;
    const uint32_t to = __cvta_generic_to_shared(&data_) + 16 * threadIdx.x;
#pragma unroll
    for (int i = 0; i < kElements * sizeof(Element) / 16; i += kWarpSize)
      CopyOrClear(to + 16 * i, from + i, bytes);
    if constexpr (kScaled) {
      const auto* scales = reinterpret_cast<const float*>(head + 2 * Slices * kElements);
      if (threadIdx.x < kPageTokens / 4)
        CopyOrClear(to + kElements, scales + before * kPageTokens + 4 * threadIdx.x, bytes);
    }
  }

  // As Scores::Add takes keys, and OnlineSoftmax::Add values.
  __device__ Stored& octet(int i) { return data_.octets[i][threadIdx.x]; }

  // [kPageTokens]
  __device__ const float* scales() const { return data_.scales; }

  // All the lane's octets in f16, without their scales.
  __device__ void ReadKeys(bool fp8, uint4 (&octets)[kOctets]) {
    if constexpr (kScaled) {
      uint32_t words[2 * kOctets];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const uint2 codes = octet(i);
        words[2 * i] = codes.x;
        words[2 * i + 1] = codes.y;
      }
      if (fp8) {
#pragma unroll
        for (int i = 0; i < kOctets; ++i) octets[i] = Fp8Decoder::Decode(words, i);
      } else {
#pragma unroll
        for (int i = 0; i < kOctets; ++i) octets[i] = Int8Decoder::Decode(words, i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) octets[i] = octet(i);
    }
  }

  // The same, with their scales.
  __device__ void ReadValues(bool fp8, uint4 (&octets)[kOctets]) {
    ReadKeys(fp8, octets);
    if constexpr (kScaled) {
      // A scale alone might be too small for f16, so it takes a power of two from the codes.
      constexpr Pair kTwo128ths = 0x20002000;
      const auto narrow = [](float2 two) { return SaturateToPair(128 * two.x, 128 * two.y); };
      const Pair early = narrow(LaneScales(scales(), 0));
      const Pair late = narrow(LaneScales(scales(), 1));
#pragma unroll
      for (uint4& four : octets) {
        four = Multiply(four, kTwo128ths);
        four = {Multiply(four.x, early), Multiply(four.y, late), Multiply(four.z, early),
                Multiply(four.w, late)};
      }
    }
  }

  // For values. A slot that was never written may hold NaN, which a weight of zero would not hide.
  // The warp that fetched them calls this once its copies have landed.
  __device__ void ClearAfter(int last_slot) {
    const auto mask = [last_slot](int slot) -> uint32_t {
      constexpr uint32_t kOne = (1U << 8 * sizeof(Element)) - 1;
      return slot < last_slot ? kOne << 8 * sizeof(Element) | kOne : slot == last_slot ? kOne : 0;
    };
    const uint32_t early = mask(threadIdx.x % 4 * 2);
    const uint32_t late = mask(threadIdx.x % 4 * 2 + 8);
#pragma unroll 2
    for (auto& octets : data_.octets) {
      Stored& own = octets[threadIdx.x];
      if constexpr (kScaled) {
        own = {own.x & (late << 16 | early), own.y & (late << 16 | early)};
      } else {
        own = {own.x & early, own.y & late, own.z & early, own.w & late};
      }
    }
    if constexpr (kScaled) {
      if (threadIdx.x > last_slot && threadIdx.x < kPageTokens) data_.scales[threadIdx.x] = 0;
      __syncwarp();
    }
  }

 private:
  struct Plain {
    Stored octets[kOctets][kWarpSize];
  };
  struct Scaled {
    Stored octets[kOctets][kWarpSize];
    float scales[kPageTokens];
  };

  // As CopyAsync of 16 bytes, but all after the first `bytes` are zeros.
  __device__ static void CopyOrClear(uint32_t shared, const void* global, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes)
                 : "memory");
  }

  std::conditional_t<kScaled, Scaled, Plain> data_;
};

// Calls visit(units), with the units of a cached head of this shape as a constant.
template <typename Visitor>
auto WithHeadUnits(const AttentionShape& shape, Visitor visit) {
  switch (CachedHeadSize(shape) / kHeadUnit) {
    case 1: return visit(std::integral_constant<int, 1>());
    case 2: return visit(std::integral_constant<int, 2>());
    case 3: return visit(std::integral_constant<int, 3>());
    case 4: return visit(std::integral_constant<int, 4>());
    case 8: return visit(std::integral_constant<int, 8>());
    default: return visit(std::integral_constant<int, 16>());
  }
}

}  // namespace bitsift::gpu
