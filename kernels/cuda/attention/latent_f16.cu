// Latent attention in f16, on the tensor cores, for any batch.
//
// The grid is [tiles][split-KV parts]. A block takes a tile of up to 64 queries, whose sums fill
// half of a multiprocessor's registers, and streams its pages through shared memory. There a page
// serves all the queries, as keys and again as values. A team of two warps takes 16 queries, and
// each warp half of the latent and half of the rotary key. Only the kernel looks at the contexts'
// lengths, so a graph can repeat it.

#include <algorithm>

#include "kernels/cuda/attention/latent_attention.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kLatentSlices = 2;
static_assert(kLatentSlices * kHeadUnit == kMaxLatentRopeSize);
constexpr int kUnitOctets = kPageTokens * kHeadUnit / 8;  // in a page

// A part writes as much as 3.5 pages hold for each 64 queries, and the merge reads it. Past the
// first few, each must have this many pages.
constexpr int kFirstParts = 2;
constexpr int kLeastPartPages = 16;
// A part with more would still be at work when the rest of a batch is done.
constexpr int kMostPartPages = 128;

// A ring of pages in shared memory. The four octets of a slot's unit change places from slot to
// slot, so that neither keys nor values are read with bank conflicts.
template <int Units>
class PageRing {
 public:
  static constexpr int kPageOctets = kLatentSlices * (Units + 1) * kUnitOctets;
  static constexpr int kStages = Units == 8 ? 4 : 6;
  static constexpr size_t kBytes = sizeof(uint4) * kStages * kPageOctets;

  __device__ PageRing(const LatentHeads& work, const int32_t* table, PageRange range,
                      int last_position, uint4* stages)
      : work_(work), table_(table), range_(range), last_position_(last_position), stages_(stages) {
    LookUp();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) Fetch(stage);
  }

  // Waits for the next page, and refills the stage of the last. The whole block must call it.
  __device__ void Advance() {
    WaitForCopies<kStages - 2>();
    __syncthreads();
    Fetch(stage_);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

  // As MmaOctets takes them, for a half of the slots.
  __device__ uint4 Keys(int unit, int half) const {
    return (page() + Swizzled(threadIdx.x))[unit * kUnitOctets + half * kWarpSize];
  }

  // As OnlineSoftmax::Add takes them, for a half of the unit.
  __device__ uint4 Values(int unit, int half) const {
    const int octet = threadIdx.x % kPageTokens * 4 + 2 * half + threadIdx.x / kPageTokens;
    const auto address = static_cast<uint32_t>(
        __cvta_generic_to_shared(page() + Swizzled(octet) + unit * kUnitOctets));
    uint4 values;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w)
                 : "r"(address)
                 : "memory");
    return values;
  }

 private:
  __device__ static unsigned Swizzled(unsigned octet) { return octet ^ octet / 8 % 4; }
  __device__ const uint4* page() const { return stages_ + stage_ * kPageOctets; }

  // A page ahead, so that its copies do not wait for the table.
  __device__ void LookUp() { next_page_ = range_.begin < range_.end ? table_[range_.begin] : 0; }

  // A slot that was never written may hold NaN, which a weight of zero would not hide. So those
  // after `last_position` are cleared, and not copied.
  __device__ void Fetch(int stage) {
    if (range_.begin < range_.end) {
      const unsigned thread = threadIdx.y * kWarpSize + threadIdx.x;
      const uint4* from = reinterpret_cast<const uint4*>(work_.Page(next_page_)) + thread;
      uint4* to = stages_ + stage * kPageOctets + Swizzled(thread);
      // A block is whole units wide, so a thread keeps to one slot.
      const int position = range_.begin * kPageTokens + thread / 4 % kPageTokens;
#pragma unroll 1
      for (int i = 0; i + thread < kPageOctets; i += blockDim.y * kWarpSize) {
        if (position <= last_position_) {
          CopyAsync(to + i, from + i);
        } else {
          to[i] = {};
        }
      }
      range_.begin += range_.stride;
      LookUp();
    }
    CommitCopies();
  }

  const LatentHeads& work_;
  const int32_t* table_;
  PageRange range_;  // of those not yet fetched
  int last_position_;
  uint4* stages_;
  int stage_ = kStages - 1;
  int next_page_;
};

// The pages of this block's part, which may be none.
__device__ PageRange PagesOfBlock(const SplitKv& parts, int last_position) {
  const int pages = last_position / kPageTokens + 1;
  const int wanted = max(min(parts.filling, kFirstParts + pages / kLeastPartPages),
                         (pages + kMostPartPages - 1) / kMostPartPages);
  const int count = parts.interleaved ? parts.count : min(parts.count, wanted);
  return PagesOfPart(0, pages - 1, blockIdx.y, count, parts.interleaved);
}

// `Units` are those of half a latent. Later tiles have more to do, so they start first.
template <int Units>
__global__ __launch_bounds__(kMostAttentionWarps* kWarpSize,
                             1) void F16LatentAttention(const __grid_constant__ LatentHeads work,
                                                        SplitKv parts, QueryTiling tiling) {
  extern __shared__ uint4 stages[];
  AwaitEarlierKernels();
  const LatentAttentionOp& op = work.op;
  const QueryTile tile(op.batch, tiling, gridDim.x - 1 - blockIdx.x);
  if (tile.empty()) return;
  const auto part_of = [&](const Query& query) {
    return work.Pair(query.token, query.head) * parts.count + blockIdx.y;
  };
  const PageRange range = PagesOfBlock(parts, tile.last_position());
  if (range.begin >= range.end) {
    const Query query = tile.At(threadIdx.y * kWarpSize + threadIdx.x, 0);
    if (query.present) parts.weights[part_of(query)] = {-INFINITY, 0};
    return;
  }
  PageRing<Units> ring(work, PageTable(op.batch, tile.sequence()), range, tile.last_position(),
                       stages);

  const int slice = threadIdx.y % kLatentSlices;
  const int first = slice * Units * kHeadUnit;
  Query queries[2];
  uint4 octets[2][Units + 1];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    queries[row] =
        tile.At(threadIdx.y / kLatentSlices * kWarpQueries + 8 * row + threadIdx.x / 4, 0);
    const Query& query = queries[row];
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      octets[row][unit] = LoadOctet(work.AbsorbedQuery(query.token, query.head),
                                    first + unit * kHeadUnit, op.shape.latent_size);
    }
    octets[row][Units] =
        LoadOctet(work.RotaryQuery(query.token, query.head), slice * kHeadUnit, op.shape.rope_size);
  }

  OnlineSoftmax<Units> softmax;
#pragma unroll 1
  for (int page = range.begin; page < range.end; page += range.stride) {
    ring.Advance();
    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * (Units + 1); ++i) {
      const int unit = i / 2 < Units ? slice * Units + i / 2 : kLatentSlices * Units + slice;
      MmaOctets<__half>(octets[0][i / 2], octets[1][i / 2], ring.Keys(unit, i % 2), scores[i % 2]);
    }
    AddTeamScores<kLatentSlices>(scores);
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] *= op.scale;
    HideUnseen(page * kPageTokens, 0, queries, scores);
    Pair weights[4];
    softmax.Weigh(scores, weights);
    softmax.Add(weights, [&](int i) { return ring.Values(slice * Units + i / 2, i % 2); });
  }

  const int size = op.shape.latent_size;
  if (parts.count == 1) {
    softmax.Store(first, size, queries, [&](const Query& query, float2 weights, bool leader) {
      return BeginResult(work.sums(), parts, part_of(query), 0, weights, leader);
    });
    return;
  }
  softmax.Store(first, size, queries, [&](const Query& query, float2 weights, bool leader) {
    if (leader) parts.weights[part_of(query)] = weights;
    return QueryResult<__half>{reinterpret_cast<__half*>(parts.values) + part_of(query) * size,
                               1 / weights.y};
  });
}

QueryTiling LatentTiling(const LatentHeads& work) {
  const int64_t teams = CeilDiv(int64_t{work.op.batch.longest_run} * work.heads, kWarpQueries);
  return {work.heads,
          kWarpQueries * std::min(static_cast<int>(teams), kMostAttentionWarps / kLatentSlices)};
}

template <int Units>
void LaunchLatentAs(const Queue& queue, const LatentHeads& work, const SplitKv& parts) {
  const QueryTiling tiling = LatentTiling(work);
  const Grid grid{dim3(tiling.Count(work.op.batch), parts.count),
                  dim3(kWarpSize, tiling.size / kWarpQueries * kLatentSlices),
                  PageRing<Units>::kBytes};
  Launch(queue, grid, F16LatentAttention<Units>, work, parts, tiling);
}

}  // namespace

int64_t F16LatentBlocks(const LatentHeads& work) {
  return std::max<int64_t>(work.op.batch.sequences, CeilDiv(work.pairs(), LatentTiling(work).size));
}

void LaunchF16LatentAttention(const Queue& queue, const LatentHeads& work, const SplitKv& parts) {
  constexpr int kMostUnits = kMaxLatentSize / kLatentSlices / kHeadUnit;
  if (CachedLatentSize(work.op.shape) == kMaxLatentSize)
    return LaunchLatentAs<kMostUnits>(queue, work, parts);
  LaunchLatentAs<kMostUnits / 2>(queue, work, parts);
}

}  // namespace bitsift::gpu
