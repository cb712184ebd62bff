#include "kernels/cuda/attention/work_list.h"

#include <algorithm>
#include <climits>

namespace bitsift::gpu {
namespace {

constexpr ScratchArray<float> kPartValues{{"attention's partial sums"}};
constexpr ScratchArray<float2> kPartWeights{{"attention's partial softmaxes"}};
constexpr ScratchArray<unsigned> kPartArrivals{{"attention's counters", true}};

// Room for the partial sums of two prefill blocks on each multiprocessor.
constexpr int64_t kPartRowsForAMultiprocessor = 256;
constexpr int64_t kPartFloatsForAMultiprocessor = 128 * kPartRowsForAMultiprocessor;

int64_t MostParts(int context) { return CeilDiv(context, int64_t{kLeastPartPages} * kPageTokens); }

// The most split items that the scratch memory has rows for.
int64_t RoomForItems(const Queue& queue, const AttentionQueries& queries, const WorkRule& rule) {
  const int row_floats = queries.output.size / (rule.narrow ? 2 : 1);
  const int64_t rows =
      std::min(kPartRowsForAMultiprocessor, kPartFloatsForAMultiprocessor / row_floats);
  return queue.multiprocessors * rows / (int64_t{rule.tile_queries} * queries.kv_heads);
}

// The host knows only the batch's totals and its longest run, so this is a bound.
int64_t MostTiles(const AttentionQueries& queries, RunLengths lengths, int tile_queries) {
  const Batch& batch = queries.batch;
  // Besides the longest run, and one token for each other run.
  const int spare_tokens = batch.tokens - batch.longest_run - (batch.sequences - 1);
  const int has_longest = batch.longest_run <= lengths.most ? 1 : 0;
  int others = batch.sequences - 1;
  if (lengths.least > 1) others = std::min(others, spare_tokens / (lengths.least - 1));
  const int64_t runs = has_longest + others;
  const int64_t tokens = has_longest * batch.longest_run + others + spare_tokens;
  const int64_t longest = std::min(lengths.most, batch.longest_run);
  return std::min(runs + (tokens * queries.group - runs) / tile_queries,
                  runs * CeilDiv(longest * queries.group, tile_queries));
}

}  // namespace

std::vector<RunLengths> RunClasses(const Queue& queue, const Batch& batch) {
  if (queue.options.deterministic) return {{1, INT_MAX}};
  std::vector<RunLengths> classes;
  if (batch.longest_run > kLongestShortRun) classes.push_back({kLongestShortRun + 1, INT_MAX});
  const int64_t shortest = batch.tokens - int64_t{batch.longest_run} * (batch.sequences - 1);
  if (shortest <= kLongestShortRun) classes.push_back({1, kLongestShortRun});
  return classes;
}

void PlanWorkList(const Queue& queue, int64_t queries, int context, int size, ScratchSizes& sizes) {
  int64_t rows = queries * (queue.options.deterministic ? kFixedParts : MostParts(context));
  int64_t floats = rows * size;
  if (!queue.options.deterministic) {
    rows = std::min(rows, queue.multiprocessors * kPartRowsForAMultiprocessor);
    floats = std::min(rows * size, queue.multiprocessors * kPartFloatsForAMultiprocessor);
    sizes.Need(kPartArrivals, rows);
  }
  sizes.Need(kPartValues, floats);
  sizes.Need(kPartWeights, rows);
}

WorkList ListWork(const Queue& queue, const Scratch& scratch, const AttentionQueries& queries,
                  RunLengths runs, const WorkRule& rule) {
  WorkList list{queries};
  list.runs = runs;
  list.tile_queries = rule.tile_queries;
  list.least_pages = rule.least_pages;
  list.whole_pages = rule.whole_pages;
  list.most_pages = rule.most_pages;
  list.partials = {scratch[kPartValues].data(), rule.narrow, scratch[kPartWeights].data(),
                   scratch[kPartArrivals].data()};
  const int64_t tiles = MostTiles(queries, runs, rule.tile_queries);
  if (queue.options.deterministic) {
    list.fixed_parts = rule.fixed_parts;
    list.most_items = static_cast<int>(tiles * rule.fixed_parts);
    list.most_split_items = rule.fixed_parts > 1 ? list.most_items : 0;
    return list;
  }

  // A window that does not start on a page's edge touches one more page.
  const int context = queries.batch.longest_context;
  const int seen = queries.window > 0 && queries.window < context - kPageTokens
                       ? queries.window + kPageTokens - 1
                       : context;
  const int64_t room = RoomForItems(queue, queries, rule);
  const int64_t filling = std::min<int64_t>(room, rule.filling_blocks / queries.kv_heads);
  const int64_t budget = std::min<int64_t>(room, rule.most_blocks / queries.kv_heads);
  const bool has_long_parts = seen > rule.most_pages * kPageTokens;
  list.filling_items = static_cast<int>(filling);
  const int64_t shared = has_long_parts ? std::max(filling, budget) : filling;
  list.most_split_items = MostParts(seen) > 1 && shared > 1 ? static_cast<int>(shared) : 0;
  // Each tile that is not split adds an item. If any is split, that leaves one tile fewer.
  list.most_items = static_cast<int>(
      std::min(tiles + std::max(list.most_split_items - 1, 0), tiles * MostParts(seen)));
  return list;
}

}  // namespace bitsift::gpu
