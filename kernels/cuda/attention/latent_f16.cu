// Latent attention in f16, on the tensor cores, for any batch.
//
// A block takes an item of the work list, with a tile of up to 64 queries, whose sums fill half of
// a multiprocessor's registers. It streams its pages through shared memory, where a page serves all
// the queries, as keys and again as values. A team of two warps takes 16 queries, and each warp
// half of the latent and half of the rotary key.

#include <algorithm>

#include "kernels/cuda/attention/latent_attention.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/split_kv.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kMostLatentWarps = 8;
constexpr int kLatentSlices = 2;
static_assert(kLatentSlices * kHeadUnit == kMaxLatentRopeSize);
constexpr int kUnitOctets = kPageTokens * kHeadUnit / 8;  // in a page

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

// `Units` are those of half a latent.
template <int Units>
__global__ __launch_bounds__(kMostLatentWarps* kWarpSize,
                             1) void F16LatentAttention(const __grid_constant__ LatentHeads work,
                                                        const __grid_constant__ WorkList list) {
  auto* const stages = reinterpret_cast<uint4*>(DynamicShared());
  const WorkItem& item = FindWork(list);
  if (!item.exists()) return LeaveWithoutWork();
  AwaitEarlierKernels();
  const LatentAttentionOp& op = work.op;
  const PartialSums& partials = list.partials;
  const PageRange range = item.Steps(list);
  if (range.begin >= range.end) {
    const int index = threadIdx.y * kWarpSize + threadIdx.x;
    if (index < item.queries) partials.weights[item.PartialRow(index, item.part)] = {-INFINITY, 0};
    return;
  }
  PageRing<Units> ring(work, item.table, range, item.last_position, stages);

  const int slice = threadIdx.y % kLatentSlices;
  const int first = slice * Units * kHeadUnit;
  const int first_row = threadIdx.y / kLatentSlices * kWarpQueries;
  const int size = op.shape.latent_size;
  int positions[2];
  uint4 octets[2][Units + 1];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Query query = item.QueryAt(first_row + LaneRow(row));
    positions[row] = query.position;
    LoadOctets<Units>(work.AbsorbedQuery(query.token, query.head), first, size, op.scale * kLog2E,
                      octets[row]);
    LoadOctets<1>(work.RotaryQuery(query.token, query.head), slice * kHeadUnit, op.shape.rope_size,
                  op.scale * kLog2E, octets[row] + Units);
  }

  OnlineSoftmax<Units> softmax;
#pragma unroll 1
  for (int page = range.begin; page < range.end; page += range.stride) {
    ring.Advance();
    Scores<1> scores;
#pragma unroll
    for (int i = 0; i < 2 * (Units + 1); ++i) {
      const int unit = i / 2 < Units ? slice * Units + i / 2 : kLatentSlices * Units + slice;
      MmaOctets<__half>(octets[0][i / 2], octets[1][i / 2], ring.Keys(unit, i % 2),
                        scores.halves[i % 2]);
    }
    AddTeamScores<kLatentSlices, kMostLatentWarps>(scores);
    scores.HideUnseen(page * kPageTokens, 0, positions);
    Pair weights[1][4];
    softmax.Weigh(scores, weights);
#pragma unroll
    for (int i = 0; i < 2 * Units; ++i)
      softmax.Add(weights[0], i, ring.Values(slice * Units + i / 2, i % 2));
  }

  const int rows = item.queries - first_row;
  if (item.parts == 1) {
    softmax.Store(rows, first, size, [&](int row, float2 weights, bool /*leader*/) {
      return FinishSoftmax(list.output, item.QueryAt(first_row + row), weights);
    });
    return;
  }
  softmax.Store(rows, first, size, [&](int row, float2 weights, bool leader) {
    const int64_t partial = item.PartialRow(first_row + row, item.part);
    if (leader) partials.weights[partial] = weights;
    return QueryResult<__half>{reinterpret_cast<__half*>(partials.values) + partial * size,
                               1 / weights.y};
  });
}

template <int Units>
void LaunchLatentAs(const Queue& queue, const LatentHeads& work, const WorkList& list) {
  const Grid grid{dim3(list.blocks()),
                  dim3(kWarpSize, list.tile_queries / kWarpQueries * kLatentSlices),
                  PageRing<Units>::kBytes};
  Launch(queue, grid, F16LatentAttention<Units>, work, list);
}

}  // namespace

// A part writes as much as 3.5 pages hold for each 64 queries, and the merge reads it.
WorkRule F16LatentRule(const Queue& queue, const LatentHeads& work, RunLengths runs) {
  const int64_t queries = int64_t{std::min(work.op.batch.longest_run, runs.most)} * work.heads;
  const int teams =
      std::min<int64_t>(CeilDiv(queries, kWarpQueries), kMostLatentWarps / kLatentSlices);
  return {.tile_queries = teams * kWarpQueries,
          .filling_blocks = queue.multiprocessors,
          .least_pages = 16,
          .most_pages = 128,
          .most_blocks = 2 * queue.multiprocessors,
          .narrow = true};
}

void LaunchF16LatentAttention(const Queue& queue, const LatentHeads& work, const WorkList& list) {
  constexpr int kMostUnits = kMaxLatentSize / kLatentSlices / kHeadUnit;
  if (CachedLatentSize(work.op.shape) == kMaxLatentSize)
    return LaunchLatentAs<kMostUnits>(queue, work, list);
  LaunchLatentAs<kMostUnits / 2>(queue, work, list);
}

}  // namespace bitsift::gpu
