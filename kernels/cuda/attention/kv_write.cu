// The first step of attention: head norms, RoPE, and the write to the cache.

#include "kernels/cuda/attention/heads.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWriteWarps = 4;

// A warp norms all the queries of a token as one vector, or all its keys.
__global__ void NormAcrossHeads(const __grid_constant__ AttentionOp op) {
  const bool keys = threadIdx.y == 1;
  const Norm& norm = keys ? op.key_norm : op.query_norm;
  if (norm.kind == NormKind::kNone || (keys && op.source == KvSource::kCache)) return;
  const AttentionShape& shape = op.shape;
  float* values = HeadOf(op, blockIdx.x, keys ? shape.heads : 0);
  TransformHead(values, (keys ? shape.kv_heads : shape.heads) * shape.head_size, norm, {},
                [&](int i, float x) { values[i] = x; });
}

// A warp takes a head of a token: a query, a key or a value.
__global__ void KvWrite(const __grid_constant__ AttentionOp op, int first_head, int end_head) {
  const int token = blockIdx.x;
  const int head = first_head + blockIdx.y * kWriteWarps + threadIdx.y;
  if (head >= end_head) return;
  if (head >= op.shape.heads) return CacheHead(op, token, head);
  float* query = HeadOf(op, token, head);
  const int kv_head = head / (op.shape.heads / op.shape.kv_heads);
  TransformQuery(op, token, op.batch.positions[token], head, kv_head,
                 [&](int i, float x) { query[i] = x; });
}

}  // namespace

void LaunchKvWrite(const Queue& queue, const AttentionOp& op) {
  AttentionOp rest = op;
  const auto write = [&](int first_head, int end_head) {
    const dim3 grid(op.batch.tokens, CeilDiv(end_head - first_head, kWriteWarps));
    KvWrite<<<grid, dim3(kWarpSize, kWriteWarps), 0, queue.stream>>>(rest, first_head, end_head);
  };
  int end_head = op.shape.heads + (op.source == KvSource::kCache ? 0 : 2 * op.shape.kv_heads);
  if (op.norms_span_heads) {
    // The norm overwrites the keys, so values that come from them go first.
    if (op.source == KvSource::kKeys) {
      write(end_head - op.shape.kv_heads, end_head);
      end_head -= op.shape.kv_heads;
    }
    NormAcrossHeads<<<op.batch.tokens, dim3(kWarpSize, 2), 0, queue.stream>>>(op);
    rest.query_norm = rest.key_norm = {};
  }
  write(0, end_head);
}

}  // namespace bitsift::gpu
