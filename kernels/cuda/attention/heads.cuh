// What a warp does to a head before attention: its norm, RoPE, smoothing, and the write to the
// cache.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {

// One position's row of AttentionOp::rope. With no pairs, nothing turns.
struct Rotation {
  const float* cosines = nullptr;
  int pairs = 0;
};

// Calls store(element, value) once for each element of a head, normed and rotated. A lane has read
// an element before it stores it, and no other lane reads it later, so `store` may write in place.
template <typename Store>
__device__ void TransformHead(const float* head, int size, const Norm& norm, Rotation rope,
                              Store store) {
  const int lane = threadIdx.x;
  float gain = 1;
  if (norm.kind != NormKind::kNone) {
    float squares = 0;
    for (int i = lane; i < size; i += kWarpSize) squares += head[i] * head[i];
    gain = rsqrtf(WarpReduce(squares, Sum()) / size + norm.epsilon);
    __syncwarp();
  }
  const auto normed = [&](int i) {
    return norm.kind != NormKind::kNone ? head[i] * (gain * norm.weight[i]) : head[i];
  };
#pragma unroll 2
  for (int i = lane; i < rope.pairs; i += kWarpSize) {
    const float first = normed(i);
    const float second = normed(rope.pairs + i);
    const float cosine = rope.cosines[i];
    const float sine = rope.cosines[rope.pairs + i];
    store(i, first * cosine - second * sine);
    store(rope.pairs + i, second * cosine + first * sine);
  }
#pragma unroll 4
  for (int i = 2 * rope.pairs + lane; i < size; i += kWarpSize) store(i, normed(i));
}

__device__ inline float QueryFactor(const QueryScaling& scaling, int position) {
  return scaling.strength != 0 ? scaling.At(position) : 1;
}

__device__ inline Rotation RotationOf(const AttentionOp& op, int token, int position) {
  if (op.rope == nullptr) return {};
  return {op.RopeRow(token, position), op.rope_size() / 2};
}

// TransformHead for a query, which is then scaled and smoothed.
template <typename Store>
__device__ void TransformQuery(const AttentionOp& op, int token, int position, int head,
                               int kv_head, Store store) {
  const int size = op.shape.head_size;
  const float* scales = op.smoothing.scales;
  const float factor = QueryFactor(op.query_scaling, position);
  TransformHead(HeadOf(op, token, head), size, op.query_norm, RotationOf(op, token, position),
                [&](int i, float x) {
                  store(i, x * (scales != nullptr ? factor * scales[kv_head * size + i] : factor));
                });
}

// The same for a key or a value. It leaves the row as it is, since the two may be one.
template <typename Store>
__device__ void TransformCached(const AttentionOp& op, int token, int position, int kv_head,
                                bool is_value, Store store) {
  const AttentionShape& shape = op.shape;
  const int skipped = is_value && op.source == KvSource::kKeysAndValues ? shape.kv_heads : 0;
  const KeySmoothing& smoothing = op.smoothing;
  TransformHead(HeadOf(op, token, shape.heads + skipped + kv_head), shape.head_size,
                is_value ? op.value_norm : op.key_norm,
                is_value ? Rotation{} : RotationOf(op, token, position), [&](int i, float x) {
                  const int channel = kv_head * shape.head_size + i;
                  if (!is_value && smoothing.scales != nullptr)
                    x = (x - smoothing.means[channel]) / smoothing.scales[channel];
                  store(i, x);
                });
}

// Writes a key or a value. `head` counts through queries, keys and values, whatever the source.
__device__ inline void CacheHead(const AttentionOp& op, int token, int head) {
  const AttentionShape& shape = op.shape;
  const int position = op.batch.positions[token];
  const bool is_value = head >= shape.heads + shape.kv_heads;
  const int kv_head = head - shape.heads - (is_value ? shape.kv_heads : 0);
  const int page = PageTable(op.batch, op.batch.token_sequences[token])[position / kPageTokens];
  const int slot = position % kPageTokens;
  const int cached_size = CachedHeadSize(shape);
  const int start = is_value ? kPageTokens * cached_size : 0;
  const bool fp8 = shape.kv_type == KvType::kFp8;
  uint8_t* const codes = PageKeys<uint8_t>(op, cached_size, page, kv_head);
  float scale = 1;
  if (HasScales(shape.kv_type)) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the output.
    uint32_t largest = 0;
    TransformCached(op, token, position, kv_head, is_value, [&](int /*i*/, float x) {
      largest = max(largest, __float_as_uint(x) & 0x7FFFFFFF);
    });
    scale = __uint_as_float(WarpReduce(largest, Max())) / (fp8 ? 448 : 127);
    auto* scales = reinterpret_cast<float*>(codes + 2 * kPageTokens * cached_size);
    if (threadIdx.x == 0) scales[(is_value ? kPageTokens : 0) + slot] = scale;
  }
  const auto store = [&](int i, float x) {
    const int index = start + (is_value ? F16ValueIndex(slot, i) : F16KeyIndex(slot, i));
    if (shape.kv_type == KvType::kF16) {
      PageKeys<__half>(op, cached_size, page, kv_head)[index] = SaturateToHalf(x);
    } else if (shape.kv_type == KvType::kF32) {
      PageKeys<float>(op, cached_size, page, kv_head)[start + slot * cached_size + i] = x;
    } else {
      x = scale > 1e-36f ? x / scale : 0;
      codes[index] =
          fp8 ? __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3) : __float2int_rn(x) + 128;
    }
  };
  TransformCached(op, token, position, kv_head, is_value, store);
#pragma unroll 1
  for (int i = shape.head_size + threadIdx.x; i < cached_size; i += kWarpSize) store(i, 0);
}

}  // namespace bitsift::gpu
