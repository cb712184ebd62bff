// The first step of attention: head norms, RoPE, and the write to the cache.

#include "kernels/cuda/attention/heads.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWriteWarps = 4;

// A warp norms all the queries of a token as one vector, or all its keys.
__global__ void NormAcrossHeads(const __grid_constant__ AttentionOp op) {
  const bool keys = threadIdx.y == 1;
  const Norm& norm = keys ? op.key_norm : op.query_norm;
  if (norm.kind == NormKind::kNone) return;
  const AttentionShape& shape = op.shape;
  float* values = op.qkv + (int64_t{blockIdx.x} * (shape.heads + 2 * shape.kv_heads) +
                            (keys ? shape.heads : 0)) *
                               shape.head_size;
  TransformHead(values, (keys ? shape.kv_heads : shape.heads) * shape.head_size, norm, {},
                [&](int i, float x) { values[i] = x; });
}

// A warp takes a head of a token: a query, a key or a value.
__global__ void KvWrite(const __grid_constant__ AttentionOp op) {
  const int token = blockIdx.x;
  const int head = blockIdx.y * kWriteWarps + threadIdx.y;
  if (head >= op.shape.heads + 2 * op.shape.kv_heads) return;
  if (head >= op.shape.heads) return CacheHead(op, token, head);
  float* query = HeadOf(op, token, head);
  const int kv_head = head / (op.shape.heads / op.shape.kv_heads);
  TransformQuery(op, token, op.batch.positions[token], head, kv_head,
                 [&](int i, float x) { query[i] = x; });
}

}  // namespace

void LaunchKvWrite(const Queue& queue, const AttentionOp& op) {
  AttentionOp rest = op;
  if (op.norms_span_heads) {
    NormAcrossHeads<<<op.batch.tokens, dim3(kWarpSize, 2), 0, queue.stream>>>(op);
    rest.query_norm = rest.key_norm = {};
  }
  const dim3 grid(op.batch.tokens, CeilDiv(op.shape.heads + 2 * op.shape.kv_heads, kWriteWarps));
  KvWrite<<<grid, dim3(kWarpSize, kWriteWarps), 0, queue.stream>>>(rest);
}

}  // namespace bitsift::gpu
