// The first step of attention: head norms, RoPE, and the write to the cache.

#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWarps = 4;

// Calls store(element, value) once for each element of a head, normed and rotated. A lane has read
// an element before it stores it, and no other lane reads it later, so `store` may write in place.
template <typename Store>
__device__ void TransformHead(const float* head, int size, const Norm& norm, const float* rope,
                              Store store) {
  const int lane = threadIdx.x;
  float gain = 1;
  if (norm.kind != NormKind::kNone) {
    float squares = 0;
    for (int i = lane; i < size; i += kWarpSize) squares += head[i] * head[i];
    gain = rsqrtf(WarpReduce(squares, Sum()) / size + norm.epsilon);
    __syncwarp();
  }
  const int half = size / 2;
  for (int i = lane; i < half; i += kWarpSize) {
    float first = head[i];
    float second = head[half + i];
    if (norm.kind != NormKind::kNone) {
      first *= gain * norm.weight[i];
      second *= gain * norm.weight[half + i];
    }
    const float cosine = rope != nullptr ? rope[i] : 1;
    const float sine = rope != nullptr ? rope[half + i] : 0;
    store(i, first * cosine - second * sine);
    store(half + i, second * cosine + first * sine);
  }
}

// A warp takes a head of a token: a query, a key or a value.
__global__ void KvWrite(const __grid_constant__ AttentionOp op) {
  const AttentionShape& shape = op.shape;
  const int size = shape.head_size;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kWarps + threadIdx.y;
  if (head >= shape.heads + 2 * shape.kv_heads) return;
  const int position = op.batch.positions[token];
  float* source = op.qkv + (int64_t{token} * (shape.heads + 2 * shape.kv_heads) + head) * size;
  const float* rope = op.rope != nullptr ? op.rope + int64_t{position} * size : nullptr;
  if (head < shape.heads) {
    TransformHead(source, size, op.query_norm, rope, [&](int i, float x) { source[i] = x; });
    return;
  }

  const bool is_value = head >= shape.heads + shape.kv_heads;
  const int kv_head = head - shape.heads - (is_value ? shape.kv_heads : 0);
  const int page = PageTable(op.batch, op.batch.token_sequences[token])[position / kPageTokens];
  const int slot = position % kPageTokens;
  const int cached_size = CachedHeadSize(shape);
  const int start = is_value ? kPageTokens * cached_size : 0;
  const auto store = [&](int i, float x) {
    if (shape.kv_type == KvType::kF32) {
      PageKeys<float>(op, cached_size, page, kv_head)[start + slot * size + i] = x;
    } else {
      const int index = is_value ? F16ValueIndex(slot, i) : F16KeyIndex(slot, i);
      PageKeys<__half>(op, cached_size, page, kv_head)[start + index] = SaturateToHalf(x);
    }
  };
  if (!is_value) TransformHead(source, size, op.key_norm, rope, store);
  for (int i = (is_value ? 0 : size) + threadIdx.x; i < cached_size; i += kWarpSize) {
    store(i, i < size ? source[i] : 0);
  }
}

}  // namespace

void LaunchKvWrite(const Queue& queue, const AttentionOp& op) {
  const dim3 grid(op.batch.tokens, CeilDiv(op.shape.heads + 2 * op.shape.kv_heads, kWarps));
  KvWrite<<<grid, dim3(kWarpSize, kWarps), 0, queue.stream>>>(op);
}

}  // namespace bitsift::gpu
