// A warp's attention from 16 queries to a run of pages, in f16, on the tensor cores. An 8-bit cache
// is decoded in registers. A warp's lanes are along x.
#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/device/decoders.cuh"

namespace bitsift::gpu {

// A slot that was never written may hold NaN, which a weight of zero would not hide.
template <int Count>
__device__ void ClearSlotsAfter(int last_slot, uint4 (&values)[Count]) {
  const auto mask = [last_slot](int slot) -> Pair {
    return slot < last_slot ? 0xFFFFFFFF : slot == last_slot ? 0xFFFF : 0;
  };
  const Pair early = mask(threadIdx.x % 4 * 2);
  const Pair late = mask(threadIdx.x % 4 * 2 + 8);
#pragma unroll
  for (uint4& four : values) four = {four.x & early, four.y & late, four.z & early, four.w & late};
}

// The first element of this warp's slice of a head.
template <int Units, int Slices>
__device__ int SliceStart() {
  return threadIdx.y % Slices * Units * kHeadUnit;
}

// A lane's share of one head of a page. If `Fresh`, it may have been written while the kernel runs.
template <int Units, int Slices, typename Element, bool Fresh>
class LanePage {
 public:
  static constexpr int kSlices = Slices;
  static constexpr bool kScaled = sizeof(Element) == 1;

  __device__ LanePage(const AttentionOp& op, int page, int kv_head)
      : head_(PageKeys<const Element>(op, Slices * Units * kHeadUnit, page, kv_head)),
        fp8_(op.shape.kv_type == KvType::kFp8) {}

  // Unscaled.
  __device__ void LoadKeys(uint4 (&keys)[2 * Units]) const { Load(head_, keys); }

  // The scales of keys 2t and 2t + 1 in a half of the page.
  __device__ float2 KeyScales(int half) const { return kScaled ? Scales(8 * half) : float2{1, 1}; }

  __device__ void LoadValues(uint4 (&values)[2 * Units]) const {
    Load(head_ + kElements, values);
    if constexpr (kScaled) {
      // A scale alone might be too small for f16, so it takes a power of two from the codes.
      constexpr Pair kTwo128ths = 0x20002000;
      const auto narrow = [](float2 two) {
        return AsPair({SaturateToHalf(128 * two.x), SaturateToHalf(128 * two.y)});
      };
      const Pair early = narrow(Scales(kPageTokens));
      const Pair late = narrow(Scales(kPageTokens + 8));
#pragma unroll
      for (uint4& four : values) {
        four = Multiply(four, kTwo128ths);
        four = {Multiply(four.x, early), Multiply(four.y, late), Multiply(four.z, early),
                Multiply(four.w, late)};
      }
    }
  }

 private:
  static constexpr int kElements = kPageTokens * Slices * Units * kHeadUnit;  // of the keys

  // The read-only cache is not coherent with writes (PTX manual, ld.global.nc).
  template <typename T>
  __device__ static T Read(const T* address) {
    return Fresh ? __ldcg(address) : __ldg(address);
  }

  __device__ float2 Scales(int first) const {
    return Read(reinterpret_cast<const float2*>(head_ + 2 * kElements) + first / 2 +
                threadIdx.x % 4);
  }

  __device__ void Load(const Element* from, uint4 (&to)[2 * Units]) const {
    from += kPageTokens * SliceStart<Units, Slices>();
    if constexpr (kScaled) {
      uint32_t words[4 * Units];
#pragma unroll
      for (int i = 0; i < 2 * Units; ++i) {
        const uint2 codes =
            Read(reinterpret_cast<const uint2*>(from) + i * kWarpSize + threadIdx.x);
        words[2 * i] = codes.x;
        words[2 * i + 1] = codes.y;
      }
#pragma unroll
      for (int i = 0; i < 2 * Units; ++i)
        to[i] = fp8_ ? Fp8Decoder::Decode(words, i) : Int8Decoder::Decode(words, i);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Units; ++i)
        to[i] = Read(reinterpret_cast<const uint4*>(from) + i * kWarpSize + threadIdx.x);
    }
  }

  const Element* head_;
  bool fp8_;
};

// Adds a page, whose first position is `start`, to the softmax.
template <int Units, typename Page>
__device__ void AttendToPage(const AttentionOp& op, Page page, int start, int last_position,
                             const Query (&queries)[2], const uint4 (&octets)[2][Units],
                             OnlineSoftmax<Units>& softmax) {
  uint4 keys[2 * Units];
  uint4 values[2 * Units];
  page.LoadKeys(keys);
  page.LoadValues(values);

  float scores[2][4] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      MmaOctets<__half>(octets[0][unit], octets[1][unit], keys[2 * unit + half], scores[half]);
    }
    const float2 key_scales = page.KeyScales(half);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[half][i] *= (i % 2 == 0 ? key_scales.x : key_scales.y) * op.scale;
  }
  AddTeamScores<Page::kSlices>(scores);
  // One branch for the page, and not one for each score.
  if (op.score_cap > 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] = CappedScore(op, scores[i / 4][i % 4]);
  }
  HideUnseen(start, op.window, queries, scores);
  Pair weights[4];
  softmax.Weigh(scores, weights);

  if (last_position - start < kPageTokens - 1) ClearSlotsAfter(last_position - start, values);
  softmax.Add(weights, [&](int i) { return values[i]; });
}

template <typename Page, int Units>
__device__ void AttendToPages(const AttentionOp& op, const int32_t* table, PageRange range,
                              int kv_head, int last_position, const Query (&queries)[2],
                              const uint4 (&octets)[2][Units], OnlineSoftmax<Units>& softmax) {
  int page = range.begin < range.end ? table[range.begin] : 0;
#pragma unroll 1
  for (int i = range.begin; i < range.end; i += range.stride) {
    const Page current(op, page, kv_head);
    // Looked up a page ahead, so that a page costs one trip to memory and not two.
    page = table[min(i + range.stride, range.end - 1)];
    AttendToPage(op, current, i * kPageTokens, last_position, queries, octets, softmax);
  }
}

// Calls visit<Units, Slices, Element>() for a cache of this shape. A slice has `Units`.
template <typename Visitor>
void WithPageType(const AttentionShape& shape, Visitor visit) {
  const auto with_units = [&]<int Units, int Slices> {
    if (HasScales(shape.kv_type)) return visit.template operator()<Units, Slices, uint8_t>();
    visit.template operator()<Units, Slices, __half>();
  };
  switch (CachedHeadSize(shape) / kHeadUnit) {
    case 1: return with_units.template operator()<1, 1>();
    case 2: return with_units.template operator()<2, 1>();
    case 3: return with_units.template operator()<3, 1>();
    case 4: return with_units.template operator()<4, 1>();
    case 8: return with_units.template operator()<kMostSliceUnits, 2>();
    default: return with_units.template operator()<kMostSliceUnits, 4>();
  }
}

}  // namespace bitsift::gpu
