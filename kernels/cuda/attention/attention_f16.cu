// Attention in f16 for any batch.
//
// A team of warps, which is one warp unless the heads are wide, takes a tile of 16 queries. So a
// page is read once for all the heads that share it.

#include "kernels/cuda/attention/attention_pages.cuh"

namespace bitsift::gpu {
namespace {

constexpr int BlockWarps(int slices) { return slices == 1 ? 4 : kMostAttentionWarps; }

constexpr QueryTiling TilingOf(const AttentionOp& op) {
  return {op.shape.heads / op.shape.kv_heads, kWarpQueries};
}

// Teams are numbered by KV head, then part, then tile: those of a block read the same pages of a
// prompt, and find them in the L1 cache. Later tiles have more to do, so they start first.
template <int Units, int Slices, typename Element>
__global__ __launch_bounds__(BlockWarps(Slices) *
                             kWarpSize) void F16Attention(const __grid_constant__ AttentionOp op,
                                                          SplitKv parts, int tiles) {
  const int team = (blockIdx.x * BlockWarps(Slices) + threadIdx.y) / Slices;
  const int part = team / tiles % parts.count;
  const int kv_head = team / tiles / parts.count;
  if (kv_head >= op.shape.kv_heads) return;
  const QueryTiling tiling = TilingOf(op);
  const QueryTile tile(op.batch, tiling, tiles - 1 - team % tiles);
  if (tile.empty()) return;

  const int first = SliceStart<Units, Slices>();
  Query queries[2];
  uint4 octets[2][Units];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    queries[row] = tile.At(8 * row + threadIdx.x / 4, kv_head * tiling.group);
    const float* head = HeadOf(op, queries[row].token, queries[row].head);
#pragma unroll
    for (int unit = 0; unit < Units; ++unit)
      octets[row][unit] = LoadOctet(head, first + unit * kHeadUnit, op.shape.head_size);
  }

  const PageRange range =
      PagesOfPart(op.FirstSeenFrom(tile.first_position()) / kPageTokens,
                  tile.last_position() / kPageTokens, part, parts.count, parts.interleaved);
  OnlineSoftmax<Units> softmax;
  AttendToPages<LanePage<Units, Slices, Element, false>>(op, PageTable(op.batch, tile.sequence()),
                                                         range, kv_head, tile.last_position(),
                                                         queries, octets, softmax);
  softmax.Store(
      first, op.shape.head_size, queries, [&](const Query& query, float2 weights, bool leader) {
        return BeginResult(OutputOf(op), parts, int64_t{query.token} * op.shape.heads + query.head,
                           part, weights, leader);
      });
}

}  // namespace

int64_t F16AttentionWarps(const AttentionOp& op) {
  return int64_t{TilingOf(op).Count(op.batch)} * op.shape.kv_heads * HeadSlices(op.shape);
}

void LaunchF16Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  WithPageType(op.shape, [&]<int Units, int Slices, typename Element> {
    const int blocks = CeilDiv(F16AttentionWarps(op) * parts.count, BlockWarps(Slices));
    F16Attention<Units, Slices, Element>
        <<<blocks, dim3(kWarpSize, BlockWarps(Slices)), 0, queue.stream>>>(
            op, parts, TilingOf(op).Count(op.batch));
  });
}

}  // namespace bitsift::gpu
