// Attention for long runs, which is bound by the tensor cores. It is tiled as in FlashAttention-2.
//
// A block takes an item of the work list: up to 128 queries that share a KV head, and a part of
// their context. The queries stay in shared memory, and a step of 64 keys and values passes through
// it. The values of a step arrive while its scores are computed, and the next keys while its values
// are summed. A warp has 32 queries, so each operand that it loads serves two products.

#include <algorithm>

#include "kernels/cuda/attention/split_kv.cuh"
#include "kernels/cuda/attention/staged_page.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kWarps = 4;

// A warp has registers for 4,096 sums. So with heads of 256 it takes 16 queries. With heads of 512,
// a team of two warps computes the same scores and each sums a slice of the values, and a step has
// only the 32 keys that fit in shared memory.
template <int HeadUnits>
struct PrefillLayout {
  static constexpr int kSlices = HeadUnits > 8 ? 2 : 1;
  static constexpr int kUnits = HeadUnits / kSlices;
  static constexpr int kRowTiles = HeadUnits > 4 ? 1 : 2;  // of 16 queries, for a warp
  static constexpr int kWarpRows = kRowTiles * kWarpQueries;
  static constexpr int kTeams = kWarps / kSlices;
  static constexpr int kStepPages = kWarps / kSlices;  // so a warp fetches one slice of one page

  // An 8-bit cache is dequantized in place, once for all the warps.
  union Side {
    StagedSide<kUnits, kSlices, __half> halves;
    StagedSide<kUnits, kSlices, uint8_t> codes;
  };

  struct Shared {
    uint4 queries[kTeams][kRowTiles][2 * HeadUnits][kWarpSize];  // as QueryOperand gives them
    Side keys[kStepPages][kSlices];
    Side values[kStepPages][kSlices];
    float key_scales[kStepPages * kPageTokens];
    // The main loop has no registers to spare for these.
    int positions[kWarps][kWarpSize];  // of a warp's rows, or -1 if it has no query
    PageRange steps;
  };
};

// Brings a warp's slice of one page of each step into shared memory, in f16.
template <typename Layout>
class PageLoader {
 public:
  __device__ PageLoader(const AttentionOp& op, const WorkItem& item,
                        typename Layout::Shared& shared)
      : op_(op), item_(item), shared_(shared) {}

  // The table's entry for a step.
  __device__ int PageOf(int step) const { return item_.PageAt(IndexOf(step)); }

  __device__ void Fetch(int page, PageSide side) const {
    auto& stage = (side == PageSide::kKeys ? shared_.keys : shared_.values)[own()][slice()];
    if (HasScales(op_.shape.kv_type)) {
      stage.codes.Fetch(op_, page, item_.kv_head, side, slice());
    } else {
      stage.halves.Fetch(op_, page, item_.kv_head, side, slice());
    }
    CommitCopies();
  }

  // The keys' scales are kept apart, to be applied to the scores in float.
  __device__ void AwaitKeys() const {
    WaitForCopies<0>();
    if (!HasScales(op_.shape.kv_type)) return;
    auto& stage = shared_.keys[own()][slice()];
    __syncwarp();
    if (slice() == 0 && threadIdx.x < kPageTokens)
      shared_.key_scales[own() * kPageTokens + threadIdx.x] = stage.codes.scales()[threadIdx.x];
    uint4 octets[kOctets];
    stage.codes.ReadKeys(fp8(), octets);
    Replace(stage, octets);
  }

  __device__ void AwaitValues(int step) const {
    WaitForCopies<0>();
    auto& stage = shared_.values[own()][slice()];
    if (HasScales(op_.shape.kv_type)) {
      __syncwarp();
      uint4 octets[kOctets];
      stage.codes.ReadValues(fp8(), octets);
      Replace(stage, octets);
    }
    const unsigned last_slot = item_.last_position - IndexOf(step) * kPageTokens;
    if (last_slot < kPageTokens - 1) stage.halves.ClearAfter(last_slot);
  }

 private:
  static constexpr int kOctets = 2 * Layout::kUnits;

  __device__ static int own() { return threadIdx.y / Layout::kSlices; }
  __device__ static int slice() { return threadIdx.y % Layout::kSlices; }
  __device__ static int IndexOf(int step) { return step * Layout::kStepPages + own(); }
  __device__ bool fp8() const { return op_.shape.kv_type == KvType::kFp8; }

  __device__ static void Replace(typename Layout::Side& stage, const uint4 (&octets)[kOctets]) {
    // A lane overwrites the codes of others.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOctets; ++i) stage.halves.octet(i) = octets[i];
  }

  const AttentionOp& op_;
  const WorkItem& item_;
  typename Layout::Shared& shared_;
};

// A warp's queries, and their softmax.
template <typename Layout>
class PrefillWarp {
 public:
  static constexpr int kRowTiles = Layout::kRowTiles;
  static constexpr int kPages = Layout::kStepPages;
  using Weights = Pair[kRowTiles][kPages][4];

  __device__ PrefillWarp(const AttentionOp& op, const WorkItem& item,
                         typename Layout::Shared& shared)
      : op_(op), item_(item), shared_(shared) {
    const int row = first_row() + threadIdx.x % Layout::kWarpRows;
    positions()[threadIdx.x] = first_row() < item.queries ? item.QueryAt(row).position : -1;
  }

  // Whether any of the warp's queries has reached the step that starts at this position.
  __device__ bool Reaches(int start) const { return start <= positions()[kWarpSize - 1]; }

  // Puts the warp's slice of its queries in shared memory, in f16 and with the scale of the scores.
  __device__ void LoadQueries() const {
    constexpr int kAtOnce = std::min(Layout::kUnits, 4);
    constexpr int kRounds = Layout::kUnits / kAtOnce;
#pragma unroll 1
    for (int i = 0; i < kRowTiles * kRounds; ++i) {
      const int tile = i / kRounds;
      const int first = slice() * Layout::kUnits + i % kRounds * kAtOnce;
      uint4 octets[2][kAtOnce];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Query query = item_.QueryAt(first_row() + tile * kWarpQueries + LaneRow(row));
        LoadOctets<kAtOnce>(HeadOf(op_, query.token, query.head), first * kHeadUnit,
                            op_.shape.head_size, op_.scale * kLog2E, octets[row]);
      }
#pragma unroll
      for (int j = 0; j < 2 * kAtOnce; ++j)
        shared_.queries[team()][tile][2 * first + j][threadIdx.x] = QueryOperand(octets, j);
    }
  }

  // From the keys of the step that starts at position `start`.
  __device__ void Weigh(int start, Weights& weights) {
    Scores<kPages> scores[kRowTiles];
    MultiplyKeys(scores);
    if (HasScales(op_.shape.kv_type)) {
#pragma unroll
      for (auto& of_tile : scores) of_tile.Scale(shared_.key_scales);
    }
    if (op_.score_cap > 0) {
#pragma unroll
      for (auto& of_tile : scores) of_tile.Cap(op_.score_cap);
    }
    // Only steps on the diagonal, or at the edge of a window, need a mask.
    if (start + kPages * kPageTokens - 1 > positions()[0] ||
        start < op_.FirstSeenFrom(positions()[kWarpSize - 1])) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const int* rows = positions() + tile * kWarpQueries;
        scores[tile].HideUnseen(start, op_.window, {rows[LaneRow(0)], rows[LaneRow(1)]});
      }
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile)
      softmaxes_[tile].Weigh(scores[tile], weights[tile]);
  }

  __device__ void AddValues(const Weights& weights) {
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
#pragma unroll
      for (int i = 0; i < 2 * Layout::kUnits; ++i) {
        const uint4 values = shared_.values[page][slice()].halves.octet(i);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile)
          softmaxes_[tile].Add(weights[tile][page], i, values);
      }
    }
  }

  __device__ void Store(const WorkList& list) const {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const int first = first_row() + tile * kWarpQueries;
      softmaxes_[tile].Store(item_.queries - first, slice() * Layout::kUnits * kHeadUnit,
                             op_.shape.head_size, [&](int row, float2 weights, bool leader) {
                               return BeginResult(list, item_, first + row, weights, leader);
                             });
    }
  }

 private:
  __device__ static int team() { return threadIdx.y / Layout::kSlices; }
  __device__ static int slice() { return threadIdx.y % Layout::kSlices; }
  __device__ static int first_row() { return team() * Layout::kWarpRows; }
  __device__ int* positions() const { return shared_.positions[threadIdx.y]; }

  __device__ void MultiplyKeys(Scores<kPages> (&scores)[kRowTiles]) const {
    constexpr int kOctets = 2 * Layout::kUnits;
#pragma unroll 8
    for (int i = 0; i < Layout::kSlices * kOctets; ++i) {
      uint4 queries[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile)
        queries[tile] = shared_.queries[team()][tile][i][threadIdx.x];
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        const uint4 keys = shared_.keys[page][i / kOctets].halves.octet(i % kOctets);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) scores[tile].Add(page, queries[tile], keys);
      }
    }
  }

  const AttentionOp& op_;
  const WorkItem& item_;
  typename Layout::Shared& shared_;
  OnlineSoftmax<Layout::kUnits> softmaxes_[kRowTiles];
};

template <typename Layout>
__global__ __launch_bounds__(kWarps* kWarpSize,
                             2) void PrefillAttention(const __grid_constant__ AttentionOp op,
                                                      const __grid_constant__ WorkList list) {
  auto& shared = *reinterpret_cast<typename Layout::Shared*>(DynamicShared());
  const WorkItem& item = FindWork(list);
  if (!item.exists()) return LeaveWithoutWork();

  const PageRange& steps = shared.steps;
  if (threadIdx.x + threadIdx.y == 0) shared.steps = item.Steps<Layout::kStepPages>(list);
  const PageLoader<Layout> loader(op, item, shared);
  PrefillWarp<Layout> warp(op, item, shared);
  __syncthreads();
  int page = loader.PageOf(steps.begin);
  AwaitEarlierKernels();
  if (steps.begin < steps.end) {
    loader.Fetch(page, PageSide::kKeys);
    if (warp.Reaches(0)) warp.LoadQueries();
  }

  // Each barrier shows the keys or the values to all warps, and frees the others for a refill.
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; step += steps.stride) {
    const int start = step * Layout::kStepPages * kPageTokens;
    loader.AwaitKeys();
    __syncthreads();
    loader.Fetch(page, PageSide::kValues);
    page = loader.PageOf(step + steps.stride);
    typename PrefillWarp<Layout>::Weights weights;
    if (warp.Reaches(start)) warp.Weigh(start, weights);

    loader.AwaitValues(step);
    __syncthreads();
    if (step + steps.stride < steps.end) loader.Fetch(page, PageSide::kKeys);
    if (warp.Reaches(start)) warp.AddValues(weights);
  }
  warp.Store(list);
}

}  // namespace

// One block keeps a multiprocessor's tensor cores fairly busy, so only long parts are cut for two.
WorkRule PrefillRule(const Queue& queue, const AttentionShape& shape) {
  const int tile_queries = WithHeadUnits(shape, [](auto units) {
    using Layout = PrefillLayout<units>;
    return Layout::kTeams * Layout::kWarpRows;
  });
  return {.tile_queries = tile_queries,
          .filling_blocks = queue.multiprocessors,
          .least_pages = 16,
          .most_pages = 128,
          .most_blocks = 2 * queue.multiprocessors};
}

void LaunchPrefillAttention(const Queue& queue, const AttentionOp& op, const WorkList& list) {
  WithHeadUnits(op.shape, [&](auto units) {
    using Layout = PrefillLayout<units>;
    static_assert(sizeof(typename Layout::Shared) <= kMostAttentionSharedBytes);
    Launch(queue, {dim3(list.blocks()), dim3(kWarpSize, kWarps), sizeof(typename Layout::Shared)},
           PrefillAttention<Layout>, op, list);
  });
}

}  // namespace bitsift::gpu
