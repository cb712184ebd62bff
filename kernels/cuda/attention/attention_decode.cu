// Attention for short runs, which is bound by memory. In a decode step it is the whole operation.
//
// A block takes an item of the work list: up to 16 queries that share a KV head, and a part of
// their context. Its teams take turns along that part, so each page is read once. A team is one
// warp, or a warp for each 128 elements of a wide head. Each warp streams its pages through a ring
// of its own in shared memory. The last blocks to finish merge the parts.

#include <algorithm>

#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/attention/split_kv.cuh"
#include "kernels/cuda/attention/staged_page.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kMostWarps = 4;
constexpr int kBlocksForAMultiprocessor = 2;
constexpr int kMostTeamPages = 16;  // as in WorkRule
constexpr int kMergeLoads = 12;     // parts that a thread has in flight

__device__ int BlockThreads() { return blockDim.y * kWarpSize; }

// A warp has registers for the queries, keys, values and sums of four units.
constexpr int SlicesOf(int head_units) { return std::max(1, head_units / 4); }

template <int HeadUnits, typename Element>
struct DecodeLayout {
  static constexpr int kSlices = SlicesOf(HeadUnits);
  static constexpr int kUnits = HeadUnits / kSlices;
  static constexpr int kMostTeams = kMostWarps / kSlices;
  static constexpr int kHeadSize = HeadUnits * kHeadUnit;
  using CacheElement = Element;
  using Side = StagedSide<kUnits, kSlices, Element>;
  using Transform = HeadTransform<(HeadUnits + 1) / 2>;

  struct Page {
    Side keys;
    Side values;
  };
  // The rings take at most 68 KB, which leaves room for two blocks on an A100.
  static constexpr int kStages = std::min<int>(4, (17 << 10) / sizeof(Page));

  // The padding of rows keeps different queries in different banks.
  struct Shared {
    uint4 queries[kWarpQueries][(HeadUnits | 1) * 4];
    float2 team_weights[kMostTeams][kWarpQueries];
    union {
      Page rings[kMostWarps][kStages];
      float4 team_values[kMostTeams][kWarpQueries][kHeadSize / 4 + 2];
    };
  };

  // A block with fewer warps has only their part of the union.
  static constexpr size_t SharedBytes(int warps) {
    const size_t start = offsetof(Shared, rings);
    return start + (sizeof(Shared) - start) * warps / kMostWarps;
  }
};

// A warp's pages, of which kStages are in flight or waiting to be read.
template <typename Layout>
class DecodeRing {
 public:
  using Page = typename Layout::Page;
  static constexpr int kStages = Layout::kStages;

  __device__ DecodeRing(const AttentionOp& op, const WorkItem& item, PageRange range, Page* stages)
      : op_(op), item_(item), kv_head_(item.kv_head), range_(range), stages_(stages) {
    LookUp();
  }

  // Fills the empty stages, with pages before entry `limit` of the table. Await needs all stages
  // filled, so a call with no limit must come before it.
  __device__ void Fill(int limit = INT_MAX) {
#pragma unroll 1
    for (; filled_ < kStages && range_.begin < limit; ++filled_) Fetch(stages_[filled_]);
  }

  __device__ Page& Await() {
    WaitForCopies<kStages - 1>();
    __syncwarp();
    return stages_[oldest_];
  }

  // Refills the stage that Await gave.
  __device__ void Release() {
    __syncwarp();
    Fetch(stages_[oldest_]);
    oldest_ = oldest_ == kStages - 1 ? 0 : oldest_ + 1;
  }

 private:
  // A lane takes one entry, so 32 pages cost one trip to the table.
  __device__ void LookUp() {
    const int index = range_.begin + threadIdx.x * range_.stride;
    entry_ = index < range_.end ? __ldca(item_.table + index) : kNoPage;
    next_lane_ = 0;
  }

  __device__ void Fetch(Page& stage) {
    if (range_.begin < range_.end) {
      const int page = __shfl_sync(kAllLanes, entry_, next_lane_);
      __builtin_assume(page >= 0);
      const int slice = threadIdx.y % Layout::kSlices;
      stage.keys.Fetch(op_, page, kv_head_, PageSide::kKeys, slice);
      stage.values.Fetch(op_, page, kv_head_, PageSide::kValues, slice);
      range_.begin += range_.stride;
      if (++next_lane_ == kWarpSize) LookUp();
    }
    CommitCopies();
  }

  const AttentionOp& op_;
  const WorkItem& item_;
  int kv_head_;
  PageRange range_;  // of those not yet fetched
  int entry_;
  int next_lane_;
  Page* stages_;
  int filled_ = 0;
  int oldest_ = 0;
};

// Starts to bring a head of a page into the L2 cache. A prefetch is no read, so it may race.
template <typename Layout>
__device__ void PrefetchPage(const AttentionOp& op, int page, int kv_head) {
  constexpr int kLineBytes = 128;
  const auto* head = reinterpret_cast<const std::byte*>(
      PageKeys<typename Layout::CacheElement>(op, Layout::kHeadSize, page, kv_head));
  const int bytes = CachedHeadBytes(op.shape.kv_type, Layout::kHeadSize);
  for (int i = (threadIdx.y * kWarpSize + threadIdx.x) * kLineBytes; i < bytes;
       i += BlockThreads() * kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(head + i));
  }
}

// The warps take turns at the tile's queries, which go to shared memory in f16. Before those come
// the token's key and value, unless `own_page` is kNoPage.
template <typename Layout>
__device__ void PrepareHeads(const AttentionOp& op, const WorkItem& item,
                             const typename Layout::Transform& transform, int own_page,
                             typename Layout::Shared& shared) {
  const int cached = own_page != kNoPage ? 2 : 0;
  const float factor = transform.query_factor();
  int row = threadIdx.y - cached;
  transform.Run(
      row, item.queries, blockDim.y,
      [&](int index) -> HeadId {
        if (index < 0) {
          return {index == -2 ? HeadKind::kKey : HeadKind::kValue, item.run_token, item.kv_head,
                  item.kv_head};
        }
        const Query query = item.QueryAt(index);
        return {HeadKind::kQuery, query.token, query.head, item.kv_head};
      },
      [&](const HeadId& id, const auto& head) {
        if (row < 0) {
          transform.template Cache<typename Layout::CacheElement>(
              id, head, {own_page, item.last_position % kPageTokens});
        } else {
          auto* query = reinterpret_cast<__half*>(shared.queries[row]);
          transform.ForEach(head, [&](int i, float x) { query[i] = SaturateToHalf(x * factor); });
        }
        row += blockDim.y;
      });
}

// The main loop. A stage is refilled as soon as its page is in registers.
template <typename Layout>
__device__ void AttendToPages(const AttentionOp& op, const WorkItem& item, PageRange range,
                              const typename Layout::Shared& shared, DecodeRing<Layout>& ring,
                              OnlineSoftmax<Layout::kUnits>& softmax) {
  constexpr int kUnits = Layout::kUnits;
  uint4 octets[2][kUnits] = {};
  int positions[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    positions[row] = item.QueryAt(LaneRow(row)).position;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int octet = (threadIdx.y % Layout::kSlices * kUnits + unit) * 4 + threadIdx.x % 4;
      if (LaneRow(row) < item.queries && 8 * octet < op.shape.head_size)
        octets[row][unit] = shared.queries[LaneRow(row)][octet];
    }
  }
  const bool fp8 = op.shape.kv_type == KvType::kFp8;
  const int last_position = item.last_position;
  // Every query sees the whole of the pages that start in this range.
  const int first_whole = op.FirstSeenFrom(last_position);
  const int last_whole = item.run_position + 1 - kPageTokens;

#pragma unroll 1
  for (int start = range.begin * kPageTokens; start < range.end * kPageTokens;
       start += range.stride * kPageTokens) {
    auto& page = ring.Await();
    uint4 keys[2 * kUnits];
    page.keys.ReadKeys(fp8, keys);
    Scores<1> scores;
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) scores.Add(0, QueryOperand(octets, i), keys[i]);
    if constexpr (Layout::Side::kScaled) scores.Scale(page.keys.scales());
#pragma unroll
    for (int i = 0; i < 8; ++i) scores.halves[i / 4][i % 4] *= op.scale * kLog2E;
    AddTeamScores<Layout::kSlices, kMostWarps>(scores);
    if (op.score_cap > 0) scores.Cap(op.score_cap);
    if (start < first_whole || start > last_whole) {
      scores.HideUnseen(start, op.window, positions);
      if (last_position - start < kPageTokens - 1) page.values.ClearAfter(last_position - start);
    }
    uint4 values[2 * kUnits];
    page.values.ReadValues(fp8, values);
    ring.Release();
    Pair weights[1][4];
    softmax.Weigh(scores, weights);
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) softmax.Add(weights[0], i, values[i]);
  }
}

// Merges the teams' softmaxes into the block's result. They pass through the rings' memory.
template <typename Layout>
__device__ void MergeTeams(const WorkList& list, const WorkItem& item,
                           const OnlineSoftmax<Layout::kUnits>& softmax,
                           typename Layout::Shared& shared) {
  const int team = threadIdx.y / Layout::kSlices;
  __syncthreads();
  softmax.Store(item.queries, threadIdx.y % Layout::kSlices * Layout::kUnits * kHeadUnit,
                Layout::kHeadSize, [&](int row, float2 weights, bool leader) {
                  if (leader) shared.team_weights[team][row] = weights;
                  return QueryResult<>{&shared.team_values[team][row][0].x, 1};
                });
  __syncthreads();
  const unsigned quads = list.output.size / 4;
#pragma unroll 1
  for (unsigned i = threadIdx.y * kWarpSize + threadIdx.x; i < item.queries * quads;
       i += BlockThreads()) {
    const int row = i / quads;
    const int quad = i % quads;
    const PartialQuad merged =
        MergeParts<Layout::kMostTeams>(blockDim.y / Layout::kSlices, [&](int of) {
          return PartialQuad{shared.team_weights[of][row], shared.team_values[of][row][quad]};
        });
    const auto [values, factor] = BeginResult(list, item, row, merged.weights, quad == 0);
    reinterpret_cast<float4*>(values)[quad] = Times(merged.values, factor);
  }
}

// The last block of a tile to arrive merges its parts. With many, that would be a long wait for one
// block's loads. So the last of each kMergeLoads neighbours first merges them into their first.
__device__ void MergeBlocks(const WorkList& list, const WorkItem& item,
                            float2 (&group_weights)[kWarpQueries]) {
  const PartialSums& partials = list.partials;
  const int thread = threadIdx.y * kWarpSize + threadIdx.x;
  const int span = item.parts > 3 * kMergeLoads ? kMergeLoads : 1;
  const int first = item.part / span * span;
#pragma unroll 1
  for (int round = span > 1 ? 0 : 1; round < 2; ++round) {
    const bool is_last = round == 1;
    const PartRange parts = is_last ? PartRange{0, (item.parts + span - 1) / span, span}
                                    : PartRange{first, min(span, item.parts - first), 1};
    // No group starts at part 1, so its counter is free.
    if (!ArrivesLast(partials.arrivals + item.PartialRow(0, is_last ? 1 : first), parts.count))
      return;
    MergeTile<kMergeLoads, false>(list, item, parts, thread, BlockThreads(),
                                  [&](int row, int quad, const PartialQuad& merged) {
                                    if (is_last) return FinishQuad(list, item, row, quad, merged);
                                    float* values = partials.values +
                                                    item.PartialRow(row, first) * list.output.size;
                                    reinterpret_cast<float4*>(values)[quad] = merged.values;
                                    if (quad == 0) group_weights[row] = merged.weights;
                                  });
    if (is_last) return;
    // Until here, other threads read the weights that these replace.
    __syncthreads();
    if (thread < item.queries)
      partials.weights[item.PartialRow(thread, first)] = group_weights[thread];
  }
}

// What may be read before AwaitEarlierKernels follows from the one kernel that may still run:
//
//  - No kernel writes the batch's arrays or the RoPE table.
//  - If not `fused`, that kernel may be KvWrite, so no page is fetched early.
//  - If `fused`, it belongs to another operation of the same step, since a step starts with an
//    upload. With KvSource::kCache, that may be the one that writes this cache. But an operation
//    that starts with KvWrite has a second kernel, and a fused one writes only the slots of the
//    step's own tokens. So every page before the token's own is complete.
template <typename Layout>
__global__ __launch_bounds__(kMostWarps* kWarpSize, kBlocksForAMultiprocessor) void DecodeAttention(
    const __grid_constant__ AttentionOp op, const __grid_constant__ WorkList list, bool fused) {
  auto& shared = *reinterpret_cast<typename Layout::Shared*>(DynamicShared());
  const WorkItem& item = FindWork(list);
  if (!item.exists()) return LeaveWithoutWork();

  const PageRange part = item.Steps(list);
  const PageRange range{part.begin + static_cast<int>(threadIdx.y) / Layout::kSlices, part.end,
                        static_cast<int>(blockDim.y) / Layout::kSlices};
  DecodeRing<Layout> ring(op, item, range, shared.rings[threadIdx.y]);
  const typename Layout::Transform transform(op, item.run_token, item.run_position);
  // Only the last part reads the token's own page, so that block writes it.
  const bool writes = fused && op.source != KvSource::kCache && item.part == item.parts - 1;
  const int own_page = writes ? item.PageAt(item.last_page()) : kNoPage;
  if (!fused) AwaitEarlierKernels();
  ring.Fill(fused ? item.last_page() : INT_MAX);
  if (writes) PrefetchPage<Layout>(op, own_page, item.kv_head);
  if (fused) AwaitEarlierKernels();

  PrepareHeads<Layout>(op, item, transform, own_page, shared);
  // This also orders the writes to the token's own page before its copies.
  __syncthreads();
  ring.Fill();
  OnlineSoftmax<Layout::kUnits> softmax;
  AttendToPages(op, item, range, shared, ring, softmax);
  MergeTeams<Layout>(list, item, softmax, shared);
  if (item.parts > 1) MergeBlocks(list, item, shared.team_weights[0]);
}

template <typename Layout>
void LaunchAs(const Queue& queue, const AttentionOp& op, const WorkList& list, bool fused) {
  static_assert(sizeof(typename Layout::Shared) <= kMostAttentionSharedBytes);
  // A block starts and ends slowly, so many sequences are better off in one wave of small blocks.
  const bool is_crowded =
      op.batch.longest_run == 1 && op.batch.sequences * list.kv_heads > 3 * queue.multiprocessors;
  const int warps = std::max(is_crowded ? kMostWarps / 2 : kMostWarps, Layout::kSlices);
  Launch(queue, {dim3(list.blocks()), dim3(kWarpSize, warps), Layout::SharedBytes(warps)},
         DecodeAttention<Layout>, op, list, fused);
}

// The operation that is left to do once KvWrite has run.
AttentionOp WithQueriesReady(AttentionOp op) {
  op.query_norm = {};
  op.rope = nullptr;
  op.query_scaling = {};
  op.smoothing = {};
  return op;
}

}  // namespace

WorkRule DecodeRule(const Queue& queue, const AttentionOp& op) {
  const int filling = kBlocksForAMultiprocessor * queue.multiprocessors;
  const int teams = kMostWarps / SlicesOf(CachedHeadSize(op.shape) / kHeadUnit);
  // A graph is sized for the model's longest context, so its spare blocks mostly find no work. One
  // for each tile keeps every part under twice the mean context. Other steps are never graphs.
  const int most = op.batch.longest_run == 1 ? op.batch.sequences * op.shape.kv_heads : 4 * filling;
  return {.tile_queries = kWarpQueries,
          .filling_blocks = filling,
          .whole_pages = std::max(4 * teams, kLeastPartPages),
          .most_pages = teams * kMostTeamPages,
          .most_blocks = most};
}

void LaunchDecodeAttention(const Queue& queue, const AttentionOp& op, const WorkList& list) {
  const bool fused = FusesKvWrite(queue, op);
  WithHeadUnits(op.shape, [&](auto units) {
    const auto launch = HasScales(op.shape.kv_type) ? LaunchAs<DecodeLayout<units, uint8_t>>
                                                    : LaunchAs<DecodeLayout<units, __half>>;
    launch(queue, fused ? op : WithQueriesReady(op), list, fused);
  });
}

}  // namespace bitsift::gpu
