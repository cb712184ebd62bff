// The first step of attention: head norms, RoPE, and the write to the cache.

#include <algorithm>

#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWriteWarps = 4;
constexpr int kHeadsOfAWarp = 6;  // which share a token's position, page and row of RoPE

// A warp norms all the queries of a token as one vector, or all its keys.
__global__ void NormAcrossHeads(const __grid_constant__ AttentionOp op) {
  AwaitEarlierKernels();
  const bool keys = threadIdx.y == 1;
  const Norm& norm = keys ? op.key_norm : op.query_norm;
  if (norm.kind == NormKind::kNone || (keys && op.source == KvSource::kCache)) return;
  const AttentionShape& shape = op.shape;
  float* values = HeadOf(op, blockIdx.x, keys ? shape.heads : 0);
  NormVector(values, (keys ? shape.kv_heads : shape.heads) * shape.head_size, norm,
             [&](int i, float x) { values[i] = x; });
}

// `head` counts through queries, keys and values, whatever the source.
__device__ HeadId IdOfHead(const AttentionShape& shape, int token, int head) {
  if (head < shape.heads)
    return {HeadKind::kQuery, token, head, head / (shape.heads / shape.kv_heads)};
  const bool is_value = head >= shape.heads + shape.kv_heads;
  const int kv_head = head - shape.heads - (is_value ? shape.kv_heads : 0);
  return {is_value ? HeadKind::kValue : HeadKind::kKey, token, kv_head, kv_head};
}

// A warp takes some heads of a token. Keys and values stay as they are in the row, since the two
// may be one. No kernel writes the batch's arrays or the RoPE table, so they are read before the
// wait.
template <int Count>
__global__ void KvWrite(const __grid_constant__ AttentionOp op, int first_head, int end_head) {
  const int token = blockIdx.x;
  const int position = op.batch.positions[token];
  const HeadTransform<Count> transform(op, token, position);
  const CacheSlot place{
      PageTable(op.batch, op.batch.token_sequences[token])[position / kPageTokens],
      position % kPageTokens};
  AwaitEarlierKernels();

  transform.Run(
      first_head + blockIdx.y * blockDim.y + threadIdx.y, end_head, gridDim.y * blockDim.y,
      [&](int index) { return IdOfHead(op.shape, token, index); },
      [&](const HeadId& id, const auto& head) {
        if (id.kind == HeadKind::kQuery) {
          float* query = HeadOf(op, token, id.head);
          transform.ForEach(head, [&](int i, float x) { query[i] = x * transform.query_factor(); });
        } else if (op.shape.kv_type == KvType::kF32) {
          transform.template Cache<float>(id, head, place);
        } else if (op.shape.kv_type == KvType::kF16) {
          transform.template Cache<__half>(id, head, place);
        } else {
          transform.template Cache<uint8_t>(id, head, place);
        }
      });
}

}  // namespace

void LaunchKvWrite(const Queue& queue, const AttentionOp& op) {
  constexpr int kCoupleElements = 2 * kWarpSize;
  const auto kernel = op.shape.head_size <= 2 * kCoupleElements
                          ? KvWrite<2>
                          : KvWrite<kMaxHeadSize / kCoupleElements>;
  AttentionOp rest = op;
  const auto write = [&](int first_head, int end_head) {
    const int warps = CeilDiv(end_head - first_head, kHeadsOfAWarp);
    const Grid grid{dim3(op.batch.tokens, CeilDiv(warps, kWriteWarps)),
                    dim3(kWarpSize, std::min(warps, kWriteWarps))};
    Launch(queue, grid, kernel, rest, first_head, end_head);
  };
  int end_head = op.shape.heads + (op.source == KvSource::kCache ? 0 : 2 * op.shape.kv_heads);
  if (op.norms_span_heads) {
    // The norm overwrites the keys, so values that come from them go first.
    if (op.source == KvSource::kKeys) {
      write(end_head - op.shape.kv_heads, end_head);
      end_head -= op.shape.kv_heads;
    }
    Launch(queue, {dim3(op.batch.tokens), dim3(kWarpSize, 2)}, NormAcrossHeads, op);
    rest.query_norm = rest.key_norm = {};
  }
  write(0, end_head);
}

}  // namespace bitsift::gpu
