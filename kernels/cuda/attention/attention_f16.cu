// Attention in f16 for any batch.
//
// The queries of a sequence that share a KV head are numbered by token, then by head, and a warp
// takes a tile of 16 of them. So a page is read once for all the heads that share it.

#include "kernels/cuda/attention/attention_pages.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWarps = 4;

// Sequence s has the tiles from FirstTile(run_starts[s], s) on. That leaves each sequence enough of
// them and at most one to spare, and needs no table.
constexpr int FirstTile(int tokens_before, int sequence, int group) {
  return tokens_before * group / kWarpQueries + sequence;
}

__device__ int SequenceOfTile(const Batch& batch, int group, int tile) {
  int started = 0;
  for (int sequence = threadIdx.x; sequence < batch.sequences; sequence += kWarpSize) {
    started += FirstTile(batch.run_starts[sequence], sequence, group) <= tile ? 1 : 0;
  }
  return __reduce_add_sync(kAllLanes, started) - 1;
}

template <int Units>
__device__ void LoadQuery(const AttentionOp& op, const Query& query, uint4 (&octets)[Units]) {
  const AttentionShape& shape = op.shape;
  const float* head =
      op.qkv +
      (int64_t{query.token} * (shape.heads + 2 * shape.kv_heads) + query.head) * shape.head_size;
#pragma unroll
  for (int unit = 0; unit < Units; ++unit) {
    const int first = unit * kHeadUnit + threadIdx.x % 4 * 8;
    const auto narrow = [](float a, float b) {
      return AsPair({SaturateToHalf(a), SaturateToHalf(b)});
    };
    octets[unit] = {};
    if (first >= shape.head_size) continue;
    const float4 a = *reinterpret_cast<const float4*>(head + first);
    const float4 b = *reinterpret_cast<const float4*>(head + first + 4);
    octets[unit] = {narrow(a.x, a.y), narrow(a.z, a.w), narrow(b.x, b.y), narrow(b.z, b.w)};
  }
}

// Warps are numbered by KV head, then part, then tile: the warps of a block read the same pages of
// a prompt, and find them in the L1 cache. Later tiles have more to do, so they start first.
template <int Units, typename Element>
__global__ __launch_bounds__(kWarps* kWarpSize) void F16Attention(
    const __grid_constant__ AttentionOp op, SplitKv parts, int tiles) {
  const Batch& batch = op.batch;
  const int warp = blockIdx.x * kWarps + threadIdx.y;
  const int tile = tiles - 1 - warp % tiles;
  const int part = warp / tiles % parts.count;
  const int kv_head = warp / tiles / parts.count;
  if (kv_head >= op.shape.kv_heads) return;

  const int group = op.shape.heads / op.shape.kv_heads;
  const int sequence = SequenceOfTile(batch, group, tile);
  const int first_token = batch.run_starts[sequence];
  const int last_query = (batch.run_starts[sequence + 1] - first_token) * group - 1;
  const int first_query = (tile - FirstTile(first_token, sequence, group)) * kWarpQueries;
  if (first_query > last_query) return;

  const int first_position = batch.positions[first_token];
  Query queries[2];
  uint4 octets[2][Units];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int wanted = first_query + 8 * row + threadIdx.x / 4;
    const int query = min(wanted, last_query);
    queries[row] = {first_token + query / group, kv_head * group + query % group,
                    first_position + query / group, wanted <= last_query};
    LoadQuery(op, queries[row], octets[row]);
  }

  const int last_position = __shfl_sync(kAllLanes, queries[1].position, kWarpSize - 1);
  const int first_seen = op.FirstSeenFrom(first_position + first_query / group);
  const int first_page = first_seen / kPageTokens;
  const int last_page = last_position / kPageTokens;
  const Span span(first_page, last_page, part, parts.count);
  PageRange range{span.begin, span.end, 1};
  if (parts.interleaved) {
    const int skipped = (part + parts.count - first_page % parts.count) % parts.count;
    range = {first_page + skipped, last_page + 1, parts.count};
  }
  OnlineSoftmax<Units> softmax;
  AttendToPages<LanePage<Units, Element, false>>(op, PageTable(batch, sequence), range, kv_head,
                                                 last_position, queries, octets, softmax);
  softmax.Store(op, queries, [&](const Query& query, float2 weights, bool leader) {
    return BeginResult(op, parts, int64_t{query.token} * op.shape.heads + query.head, part, weights,
                       leader);
  });
}

int TileCount(const AttentionOp& op) {
  return FirstTile(op.batch.tokens, op.batch.sequences, op.shape.heads / op.shape.kv_heads);
}

}  // namespace

int64_t F16AttentionWarps(const AttentionOp& op) {
  return int64_t{TileCount(op)} * op.shape.kv_heads;
}

void LaunchF16Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  const int blocks = CeilDiv(F16AttentionWarps(op) * parts.count, kWarps);
  WithPageType(op.shape, [&]<int Units, typename Element> {
    F16Attention<Units, Element>
        <<<blocks, dim3(kWarpSize, kWarps), 0, queue.stream>>>(op, parts, TileCount(op));
  });
}

}  // namespace bitsift::gpu
