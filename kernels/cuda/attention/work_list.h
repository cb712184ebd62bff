// How attention is shared out among blocks.
//
// The queries of a run that share a KV head are numbered by token, then by head, and cut into
// tiles. A long context is cut into parts (split-KV, or flash-decoding), which leave their
// softmaxes unfinished for a merge. A block takes one item of the work list: a part of a tile.
//
// A graph replays one launch for all lengths of context, so the host only bounds the list. Each
// block finds its own item from the batch, in work_list.cuh.
#pragma once

#include <vector>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/scratch.h"

namespace bitsift::gpu {

// A shorter part would write nearly as much as it reads.
inline constexpr int kLeastPartPages = 8;

// The parts of every context on a deterministic queue.
inline constexpr int kFixedParts = 8;

// The runs that a launch takes. Short runs have a launch and a work list of their own, so that
// their contexts are spread over the device whatever else the step holds.
struct RunLengths {
  bool are_short() const { return most <= kLongestShortRun; }

  int least = 0;
  int most = 0;
};

// Where finished softmaxes go.
struct SoftmaxOutput {
  float* values = nullptr;
  int size = 0;
  int token_stride = 0;  // in rows of `size`, as is the next
  int head_stride = 1;
  const float* sinks = nullptr;  // [heads], optional
};

// What attention and latent attention have in common.
struct AttentionQueries {
  Batch batch;
  int kv_heads = 1;
  int group = 0;  // heads for each KV head
  int window = 0;
  SoftmaxOutput output;
};

// How a kernel wants its work cut.
struct WorkRule {
  int tile_queries = 0;
  // Contexts are cut until the launch has about this many blocks, in proportion to their work.
  int filling_blocks = 0;
  // A context has at most one part for each this many pages, or else two. It is no less than
  // kLeastPartPages.
  int least_pages = kLeastPartPages;
  // A context of no more pages is done sooner whole than its parts could be merged.
  int whole_pages = kLeastPartPages;
  // A part with more pages would still be at work when the rest of a batch is done. So it is cut
  // further, as long as its share of `most_blocks` allows.
  int most_pages = 0;
  int most_blocks = 0;
  int fixed_parts = kFixedParts;
  bool narrow = false;  // as in PartialSums
};

// A row for each query and part of the runs that are split. Scores are in units of log2.
struct PartialSums {
  // [rows][size]: the sum of the values, each times 2^(score - peak).
  float* values = nullptr;
  // If set, `values` holds f16 instead, divided by the part's total. That halves their bytes.
  bool narrow = false;
  // [rows]: the peak score, which is -infinity for an empty part, and the sum of 2^(score - peak).
  float2* weights = nullptr;
  unsigned* arrivals = nullptr;  // [rows], zero between launches
};

// Items are counted for one KV head. Those of split runs come first, as they tend to be longest.
struct WorkList : AttentionQueries {
  int blocks() const { return most_items * kv_heads; }

  RunLengths runs;
  int tile_queries = 0;
  int filling_items = 0;
  int most_split_items = 0;  // 0 if no run can be split
  int most_items = 0;
  int least_pages = 0;
  int whole_pages = 0;
  int most_pages = 0;
  // If not 0, every context has this many parts, which take turns along it. That gives batch
  // invariance, as it does not depend on where a batch's queries end.
  int fixed_parts = 0;
  PartialSums partials;
};

// The launches of a step: its long runs and then its short ones, each if the batch may have any. A
// deterministic queue takes all runs as long ones.
std::vector<RunLengths> RunClasses(const Queue& queue, const Batch& batch);

// The scratch memory for the parts of some queries, whose values have `size` elements.
void PlanWorkList(const Queue& queue, int64_t queries, int context, int size, ScratchSizes& sizes);

WorkList ListWork(const Queue& queue, const Scratch& scratch, const AttentionQueries& queries,
                  RunLengths runs, const WorkRule& rule);

// Finishes the split runs of a list, if it may have any.
void LaunchMergeSplitKv(const Queue& queue, const WorkList& list);

}  // namespace bitsift::gpu
