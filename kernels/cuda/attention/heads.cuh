// What a warp does to a head before attention: its norm, RoPE, smoothing, and the write to the
// cache. A head stays in registers, so all its loads are in flight at once.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {

// Calls store(element, value) once for each element of a normed vector of any size. A lane has read
// an element before it stores it, and no other lane reads it later, so `store` may write in place.
template <typename Store>
__device__ void NormVector(const float* vector, int size, const Norm& norm, Store store) {
  const bool norms = norm.kind != NormKind::kNone;
  float squares = 0;
  for (int i = threadIdx.x; norms && i < size; i += kWarpSize) squares += vector[i] * vector[i];
  const float gain = rsqrtf(WarpReduce(squares, Sum()) / size + norm.epsilon);
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kWarpSize)
    store(i, norms ? vector[i] * (gain * norm.weight[i]) : vector[i]);
}

__device__ inline float QueryFactor(const QueryScaling& scaling, int position) {
  return scaling.strength != 0 ? scaling.At(position) : 1;
}

enum class HeadKind { kQuery, kKey, kValue };

// A head of a token's row.
struct HeadId {
  HeadKind kind;
  int token;
  int head;  // among those of its kind
  int kv_head;
};

// Where a key or a value goes.
struct CacheSlot {
  int page;
  int slot;
};

// Transforms heads of up to 64 * `Count` elements, at one position. A lane holds `Count` couples of
// elements: the two that RoPE turns together, or two that do not turn.
template <int Count>
class HeadTransform {
 public:
  struct Head {
    float2 couples[Count];
  };

  // Reads the token's row of the RoPE table, and nothing that a kernel writes.
  __device__ HeadTransform(const AttentionOp& op, int token, int position)
      : op_(op),
        pairs_(op.rope != nullptr ? op.rope_size() / 2 : 0),
        query_factor_(QueryFactor(op.query_scaling, position)) {
    const float* row = pairs_ > 0 ? op.RopeRow(token, position) : nullptr;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      turns_[i] = Turns(i) ? float2{row[Couple(i)], row[pairs_ + Couple(i)]} : float2{};
    }
  }

  // Calls finish(id, head) for id_of(first), id_of(first + stride) and so on, before `end`. A head
  // is normed, and then rotated and smoothed unless it is a value. Each is
  // loaded while the one before it is at work.
  template <typename IdOf, typename Finish>
  __device__ void Run(int first, int end, int stride, IdOf id_of, Finish finish) const {
    if (first >= end) return;
    HeadId next_id = id_of(first);
    Head next = Load(next_id);
#pragma unroll 1
    for (int index = first; index < end; index += stride) {
      const HeadId id = next_id;
      Head head = next;
      if (index + stride < end) {
        next_id = id_of(index + stride);
        next = Load(next_id);
      }
      Normalize(id, head);
      if (id.kind != HeadKind::kValue) {
        Rotate(head);
        if (op_.smoothing.scales != nullptr) Smooth(id, head);
      }
      finish(id, head);
    }
  }

  // What a finished query must still be multiplied by.
  __device__ float query_factor() const { return query_factor_; }

  // Calls store(element, value) for each of this lane's elements.
  template <typename Store>
  __device__ void ForEach(const Head& head, Store store) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!Exists(i)) break;
      store(Elements(i).x, head.couples[i].x);
      store(Elements(i).y, head.couples[i].y);
    }
  }

  // Writes a key or a value to a cache of `Element`: float, __half, or uint8_t for 8 bits.
  template <typename Element>
  __device__ void Cache(const HeadId& id, const Head& head, CacheSlot place) const {
    const int size = CachedHeadSize(op_.shape);
    const bool is_value = id.kind == HeadKind::kValue;
    const bool fp8 = op_.shape.kv_type == KvType::kFp8;
    Element* const keys = PageKeys<Element>(op_, size, place.page, id.kv_head);
    float scale = 1;
    if constexpr (sizeof(Element) == 1) {
      scale = LargestMagnitude(head) / (fp8 ? 448 : 127);
      auto* scales = reinterpret_cast<float*>(keys + 2 * kPageTokens * size);
      if (threadIdx.x == 0) scales[(is_value ? kPageTokens : 0) + place.slot] = scale;
    }
    Element* const elements = keys + (is_value ? kPageTokens * size : 0);
    const auto store = [&](int i, float x) {
      const int index = is_value ? F16ValueIndex(place.slot, i) : F16KeyIndex(place.slot, i);
      if constexpr (sizeof(Element) == 4) {
        elements[place.slot * size + i] = x;
      } else if constexpr (sizeof(Element) == 2) {
        elements[index] = SaturateToHalf(x);
      } else {
        x = scale > 1e-36f ? x / scale : 0;
        elements[index] =
            fp8 ? __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3) : __float2int_rn(x) + 128;
      }
    };
    ForEach(head, store);
#pragma unroll 1
    for (int i = op_.shape.head_size + threadIdx.x; i < size; i += kWarpSize) store(i, 0);
  }

 private:
  __device__ static int Couple(int i) { return i * kWarpSize + threadIdx.x; }
  __device__ bool Exists(int i) const { return 2 * Couple(i) < op_.shape.head_size; }
  __device__ bool Turns(int i) const { return Couple(i) < pairs_; }
  __device__ int2 Elements(int i) const {
    return Turns(i) ? int2{Couple(i), pairs_ + Couple(i)}
                    : int2{pairs_ + Couple(i), op_.shape.head_size / 2 + Couple(i)};
  }

  __device__ Head Gather(const float* from) const {
    Head head;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      head.couples[i] = Exists(i) ? float2{from[Elements(i).x], from[Elements(i).y]} : float2{};
    return head;
  }

  __device__ Head Load(const HeadId& id) const {
    const AttentionShape& shape = op_.shape;
    const bool follows_keys = id.kind == HeadKind::kValue && op_.source == KvSource::kKeysAndValues;
    const int before =
        id.kind == HeadKind::kQuery ? 0 : shape.heads + (follows_keys ? shape.kv_heads : 0);
    return Gather(HeadOf(op_, id.token, before + id.head));
  }

  __device__ void Normalize(const HeadId& id, Head& head) const {
    const Norm& norm = id.kind == HeadKind::kQuery ? op_.query_norm
                       : id.kind == HeadKind::kKey ? op_.key_norm
                                                   : op_.value_norm;
    if (norm.kind == NormKind::kNone) return;
    const Head weights = Gather(norm.weight);
    float squares = 0;
#pragma unroll
    for (const auto [x, y] : head.couples) squares += x * x + y * y;
    const float gain = rsqrtf(WarpReduce(squares, Sum()) / op_.shape.head_size + norm.epsilon);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      head.couples[i].x *= gain * weights.couples[i].x;
      head.couples[i].y *= gain * weights.couples[i].y;
    }
  }

  __device__ void Rotate(Head& head) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto [x, y] = head.couples[i];
      const auto [cosine, sine] = turns_[i];
      if (Turns(i)) head.couples[i] = {x * cosine - y * sine, y * cosine + x * sine};
    }
  }

  __device__ void Smooth(const HeadId& id, Head& head) const {
    const int channel = id.kv_head * op_.shape.head_size;
    const Head scales = Gather(op_.smoothing.scales + channel);
    const Head means = Gather(op_.smoothing.means + channel);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!Exists(i)) break;
      const auto [x, y] = head.couples[i];
      const float2 scale = scales.couples[i];
      const float2 mean = means.couples[i];
      head.couples[i] = id.kind == HeadKind::kQuery
                            ? float2{x * scale.x, y * scale.y}
                            : float2{(x - mean.x) / scale.x, (y - mean.y) / scale.y};
    }
  }

  // Magnitudes are compared as integers, so that a NaN wins and reaches the output.
  __device__ static float LargestMagnitude(const Head& head) {
    uint32_t largest = 0;
#pragma unroll
    for (const auto [x, y] : head.couples) {
      largest = max(largest, max(__float_as_uint(x) & 0x7FFFFFFF, __float_as_uint(y) & 0x7FFFFFFF));
    }
    return __uint_as_float(__reduce_max_sync(kAllLanes, largest));
  }

  const AttentionOp& op_;
  int pairs_;
  float query_factor_;
  float2 turns_[Count];  // cosines and sines
};

}  // namespace bitsift::gpu
