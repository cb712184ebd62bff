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
  for (int i = lane; i < rope.pairs; i += kWarpSize) {
    const float first = normed(i);
    const float second = normed(rope.pairs + i);
    const float cosine = rope.cosines[i];
    const float sine = rope.cosines[rope.pairs + i];
    store(i, first * cosine - second * sine);
    store(rope.pairs + i, second * cosine + first * sine);
  }
  for (int i = 2 * rope.pairs + lane; i < size; i += kWarpSize) store(i, normed(i));
}

__device__ inline Rotation RotationOf(const AttentionOp& op, int token, int position) {
  if (op.rope == nullptr) return {};
  return {op.RopeRow(token, position), op.rope_size() / 2};
}

// `head` counts through a token's queries, keys and values.
__device__ inline float* HeadOf(const AttentionOp& op, int token, int head) {
  return op.qkv +
         (int64_t{token} * (op.shape.heads + 2 * op.shape.kv_heads) + head) * op.shape.head_size;
}

// TransformHead for a query, which is then smoothed.
template <typename Store>
__device__ void TransformQuery(const AttentionOp& op, int token, int position, int head,
                               int kv_head, Store store) {
  const int size = op.shape.head_size;
  const float* scales = op.smoothing.scales;
  TransformHead(
      HeadOf(op, token, head), size, op.query_norm, RotationOf(op, token, position),
      [&](int i, float x) { store(i, scales != nullptr ? x * scales[kv_head * size + i] : x); });
}

// The same for a key.
template <typename Store>
__device__ void TransformKey(const AttentionOp& op, int token, int position, int kv_head,
                             Store store) {
  const int size = op.shape.head_size;
  const KeySmoothing& smoothing = op.smoothing;
  TransformHead(HeadOf(op, token, op.shape.heads + kv_head), size, op.key_norm,
                RotationOf(op, token, position), [&](int i, float x) {
                  if (smoothing.scales == nullptr) return store(i, x);
                  const int channel = kv_head * size + i;
                  store(i, (x - smoothing.means[channel]) / smoothing.scales[channel]);
                });
}

// Writes a finished head with store(element, code), and returns its scale.
template <typename Store>
__device__ float QuantizeHead(const float* head, const AttentionShape& shape, Store store) {
  // Magnitudes are compared as integers, so that a NaN wins and reaches the output.
  uint32_t largest = 0;
  for (int i = threadIdx.x; i < shape.head_size; i += kWarpSize)
    largest = max(largest, __float_as_uint(head[i]) & 0x7FFFFFFF);
  const bool fp8 = shape.kv_type == KvType::kFp8;
  const float scale = __uint_as_float(WarpReduce(largest, Max())) / (fp8 ? 448 : 127);
  for (int i = threadIdx.x; i < CachedHeadSize(shape); i += kWarpSize) {
    const float x = i < shape.head_size && scale > 1e-36f ? head[i] / scale : 0;
    store(i, fp8 ? __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3) : __float2int_rn(x) + 128);
  }
  return scale;
}

// For a key or a value.
__device__ inline void CacheHead(const AttentionOp& op, int token, int head) {
  const AttentionShape& shape = op.shape;
  const int size = shape.head_size;
  const int position = op.batch.positions[token];
  float* source = HeadOf(op, token, head);
  const bool is_value = head >= shape.heads + shape.kv_heads;
  const int kv_head = head - shape.heads - (is_value ? shape.kv_heads : 0);
  const int page = PageTable(op.batch, op.batch.token_sequences[token])[position / kPageTokens];
  const int slot = position % kPageTokens;
  const int cached_size = CachedHeadSize(shape);
  const int start = is_value ? kPageTokens * cached_size : 0;
  if (HasScales(shape.kv_type)) {
    if (!is_value)
      TransformKey(op, token, position, kv_head, [&](int i, float x) { source[i] = x; });
    __syncwarp();
    uint8_t* codes = PageKeys<uint8_t>(op, cached_size, page, kv_head);
    const float scale = QuantizeHead(source, shape, [&](int i, uint8_t code) {
      codes[start + (is_value ? F16ValueIndex(slot, i) : F16KeyIndex(slot, i))] = code;
    });
    auto* scales = reinterpret_cast<float*>(codes + 2 * kPageTokens * cached_size);
    if (threadIdx.x == 0) scales[(is_value ? kPageTokens : 0) + slot] = scale;
    return;
  }
  const auto store = [&](int i, float x) {
    if (shape.kv_type == KvType::kF32) {
      PageKeys<float>(op, cached_size, page, kv_head)[start + slot * size + i] = x;
    } else {
      const int index = is_value ? F16ValueIndex(slot, i) : F16KeyIndex(slot, i);
      PageKeys<__half>(op, cached_size, page, kv_head)[start + index] = SaturateToHalf(x);
    }
  };
  if (!is_value) TransformKey(op, token, position, kv_head, store);
  for (int i = (is_value ? 0 : size) + threadIdx.x; i < cached_size; i += kWarpSize) {
    store(i, i < size ? source[i] : 0);
  }
}

}  // namespace bitsift::gpu
