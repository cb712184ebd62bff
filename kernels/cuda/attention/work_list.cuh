// A block's item of the work list. A warp's lanes are along x, and a block's warps along y.
#pragma once

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {

struct Query {
  int token;
  int head;
  int position;
};

struct PageRange {
  int begin;
  int end;
  int stride;
};

struct WorkItem {
  __device__ bool exists() const { return parts > 0; }

  // An index past the tile's end repeats its last query.
  __device__ Query QueryAt(int index) const {
    const unsigned query = first_query + min(index, queries - 1);
    const int step = query / group;
    return {run_token + step, static_cast<int>(kv_head * group + query % group),
            run_position + step};
  }

  // This part's share of the tile's context, in steps of `StepPages`. It may be empty.
  template <int StepPages = 1>
  __device__ PageRange Steps(const WorkList& list) const {
    const int first = first_page / StepPages;
    const int count = last_page() / StepPages + 1 - first;
    if (list.fixed_parts > 0)
      return {first + (part + parts - first % parts) % parts, first + count, parts};
    return {first + count * part / parts, first + count * (part + 1) / parts, 1};
  }

  __device__ int last_page() const { return last_position / kPageTokens; }

  // An entry of the page table, or kNoPage if the tile does not see that page.
  __device__ int PageAt(int index) const {
    return index >= first_page && index <= last_page() ? __ldca(table + index) : kNoPage;
  }

  // Of PartialSums.
  __device__ int64_t PartialRow(int index, int of_part) const {
    return first_partial_row + index * parts + of_part;
  }

  const int32_t* table;
  int kv_head;
  unsigned group;
  int run_token;
  int run_position;
  int first_query;  // of the tile, in its run
  int queries;
  int first_page;  // that the tile's first query sees
  int last_position;
  int part;
  int parts;
  int first_partial_row;
};

namespace work_list {

// A sequence's run. It has no tiles if the list leaves it out.
struct ListedRun {
  int token;
  int position;
  int page_start;
  unsigned queries;
  unsigned tiles;
  unsigned pages;  // that its middle token sees
};

__device__ inline int FirstPageSeen(const WorkList& list, int position) {
  return list.window > 0 ? max(position + 1 - list.window, 0) / kPageTokens : 0;
}

__device__ inline ListedRun RunOf(const WorkList& list, int sequence) {
  const Batch& batch = list.batch;
  if (sequence >= batch.sequences) return {};
  // In a decode step, that saves a trip to memory.
  const bool single = batch.longest_run == 1;
  const int token = single ? sequence : batch.run_starts[sequence];
  const int length = single ? 1 : batch.run_starts[sequence + 1] - token;
  if (length < list.runs.least || length > list.runs.most) return {};
  const int position = batch.positions[token];
  const unsigned middle = position + length / 2;
  const unsigned queries = length * list.group;
  return {token,
          position,
          batch.page_starts[sequence],
          queries,
          (queries + list.tile_queries - 1) / list.tile_queries,
          middle / kPageTokens + 1 - FirstPageSeen(list, middle)};
}

struct Survey {
  float page_share = 0;     // what one page of one tile is of the whole list's work
  unsigned most_pages = 0;  // of a run
};

// A kernel and its merge must agree on it to the bit, so nothing is left for the compiler to
// contract.
__device__ inline Survey SurveyRuns(const WorkList& list) {
  float pages = 0;
  unsigned most = 0;
#pragma unroll 1
  for (int first = 0; first < list.batch.sequences; first += kWarpSize) {
    const ListedRun run = RunOf(list, first + threadIdx.x);
    pages = __fmaf_rn(run.tiles, run.pages, pages);
    most = max(most, run.pages);
  }
  // The excess keeps a whole number of parts from being rounded down, and is too small to add one.
  return {__fdividef(1 + 0x1p-16f, WarpReduce(pages, Sum())), __reduce_max_sync(kAllLanes, most)};
}

// Shares are rounded down, so all the split runs together have at most `most_split_items`.
__device__ inline int PartsOf(const WorkList& list, unsigned pages, float page_share) {
  if (list.fixed_parts > 0) return list.fixed_parts;
  const auto share_of = [&](int items) {
    return __float2uint_rd(__fmul_rn(pages * items, page_share));
  };
  const unsigned wanted =
      max(share_of(list.filling_items), (pages + list.most_pages - 1) / list.most_pages);
  const unsigned deserved =
      pages <= list.whole_pages ? 1 : max(2U, (pages + list.least_pages - 1) / list.least_pages);
  return max(min(min(wanted, deserved), share_of(list.most_split_items)), 1U);
}

__device__ inline int SumOfEarlierLanes(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, distance);
    if (threadIdx.x >= distance) sum += other;
  }
  return sum - value;
}

// Item `index` of a run, which `rows_before` partial rows precede for each KV head. The tiles of a
// part are neighbours, so they find its pages in the L2 cache. Later tiles have more to do, so they
// start first.
__device__ inline WorkItem ItemOf(const WorkList& list, const ListedRun& run, int parts,
                                  unsigned index, int rows_before) {
  const int kv_head = blockIdx.x % list.kv_heads;
  const int tile = run.tiles - 1 - index % run.tiles;
  const unsigned first = tile * list.tile_queries;
  const unsigned end = min(first + list.tile_queries, run.queries);
  WorkItem item;
  item.table = list.batch.pages + run.page_start;
  item.kv_head = kv_head;
  item.group = list.group;
  item.run_token = run.token;
  item.run_position = run.position;
  item.first_query = first;
  item.queries = end - first;
  item.first_page = FirstPageSeen(list, run.position + first / item.group);
  item.last_position = run.position + (end - 1) / item.group;
  item.part = index / run.tiles;
  item.parts = parts;
  item.first_partial_row = rows_before * list.kv_heads + (kv_head * run.queries + first) * parts;
  return item;
}

// A warp walks the batch, 32 sequences at a time: once for any runs that are split, and once for
// the others.
__device__ inline void Search(const WorkList& list, WorkItem& found) {
  const int wanted = blockIdx.x / list.kv_heads;
  const bool shares = list.most_split_items > 0 && list.fixed_parts == 0;
  const auto [page_share, most_pages] = shares ? SurveyRuns(list) : Survey{};
  const bool splits = list.most_split_items > 0 && PartsOf(list, most_pages, page_share) > 1;
  // In a decode step with no splits, an item is a sequence, and the walk starts there.
  const bool is_direct = !splits && list.batch.longest_run == 1 && list.group <= list.tile_queries;
  int items = is_direct ? wanted : 0;
  int rows = 0;
#pragma unroll 1
  for (int round = splits ? 0 : 1; round < 2; ++round) {
#pragma unroll 1
    for (int first = is_direct ? wanted : 0; first < list.batch.sequences; first += kWarpSize) {
      const ListedRun run = RunOf(list, first + threadIdx.x);
      int parts = PartsOf(list, run.pages, page_share);
      if ((parts > 1) != (round == 0)) parts = 0;
      const int own_items = run.tiles * parts;
      const int items_before = items + SumOfEarlierLanes(own_items);
      const bool precedes = items_before + own_items <= wanted;
      rows += __reduce_add_sync(kAllLanes, precedes ? run.queries * parts : 0);
      if (items_before <= wanted && !precedes)
        found = ItemOf(list, run, parts, wanted - items_before, rows);
      items = __shfl_sync(kAllLanes, items_before + own_items, kWarpSize - 1);
      if (items > wanted) return;
    }
  }
  if (threadIdx.x == 0) found.parts = 0;
}

}  // namespace work_list

// The whole block must call it. It reads only the batch's arrays, which are uploaded and which no
// kernel writes, so it may come before AwaitEarlierKernels. The item stays in shared memory, where
// it takes no registers from a main loop.
__device__ inline const WorkItem& FindWork(const WorkList& list) {
  __shared__ WorkItem item;
  if (threadIdx.y == 0) work_list::Search(list, item);
  __syncthreads();
  return item;
}

// For a block with no work. One block always waits, or a launch with no work at all would let the
// kernels before and after it overlap.
__device__ inline void LeaveWithoutWork() {
  if (blockIdx.x == 0) AwaitEarlierKernels();
}

}  // namespace bitsift::gpu
