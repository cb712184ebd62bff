// Sampling in one launch, with a team of blocks for each row of logits. The settings are in device
// memory, so a row's team makes only the passes that they need:
//
//   Summarize      always; a greedy or forced row needs no other, and its team never meets
//   Filter         up to three passes for top-k, and up to three for top-p
//   WeighSlices    for a draw
//
// The last block to leave then picks the token.

#include <string>

#include "kernels/cuda/logits/penalties.cuh"
#include "kernels/random.h"

namespace bitsift::gpu {
namespace sampling {
namespace {

// Up to here, the weights of a row add up within 64 bits.
constexpr int kMaxVocabulary = 1 << 23;

// [rows][slices][kSliceLogits]. The model's own logits must last, for the log-probability of the
// token that is drawn.
constexpr ScratchArray<float> kPenalizedLogits{{"penalized logits"}};
constexpr ScratchArray<Mass> kSliceMasses{{"weights of logits"}};        // [rows][slices]
constexpr ScratchArray<float> kLeastLogits{{"thresholds of sampling"}};  // [rows]

struct SampleScratch {
  Summary* summaries;
  TeamHistograms* histograms;
  Mass* slice_masses;
  float* penalized_logits;
  float* least_logits;
};

__global__ void RecordTokens(RecordTokensOp op) {
  AwaitEarlierKernels();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= op.batch.tokens) return;
  int32_t token = op.tokens[i];
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[i]);
  const int64_t place = PagedIndex(table, op.batch.positions[i]);
  if (token < 0) op.tokens[i] = token = max(op.previous[PendingToken(token)].token, 0);
  op.history[place] = token;
}

// A logit's weight in the draw, or 0 if it is under either limit.
class Weigher {
 public:
  // The reciprocal of a tiny temperature would overflow, so part of it is a factor of its own.
  __device__ Weigher(float best, float temperature, float least_logit, float least_weight)
      : best_(best),
        boost_(temperature < 0x1p-64F ? 0x1p64F : 1),
        scale_(kLog2E / (temperature * boost_)),
        least_logit_(least_logit),
        least_weight_(least_weight) {}

  __device__ Mass operator()(float logit) const {
    const float weight = exp2f((logit - best_) * boost_ * scale_);
    return __float2ull_rn(logit >= least_logit_ && weight >= least_weight_ ? weight * 0x1p40F : 0);
  }

 private:
  float best_;
  float boost_;
  float scale_;
  float least_logit_;
  float least_weight_;
};

// A row cannot be sampled if a logit is NaN or plus infinity, or none is finite.
__device__ bool IsUsable(uint32_t best_rank) {
  return best_rank > kLowestRank && best_rank < kInfiniteRank;
}

// The stages of sampling the block's row. All the block's threads call each.
class RowSampler {
 public:
  __device__ RowSampler(const SampleOp& op, const Teams& teams, const SampleScratch& scratch)
      : op_(op),
        teams_(teams),
        scratch_(scratch),
        row_(teams.first_row + blockIdx.y),
        request_(op.requests[row_]),
        summaries_(scratch.summaries, teams) {}

  __device__ bool draws() const { return !is_forced() && request_.settings.temperature > 0; }
  __device__ bool selects() const { return draws() && (has_top_k() || has_top_p()); }

  __device__ void Summarize(Share share, BlockCounters& uses) const {
#pragma unroll 1
    for (int first = share.first; first < share.end; first += kWindowSlices) {
      if (penalizes()) CountUses(op_, row_, first * kSliceLogits, uses);
      ForEachSliceOf({first, min(first + kWindowSlices, share.end)}, [&](int index) {
        Slice slice = model_logits().Load(index);
        Summary summary{};
        summary.rank = summary.model_rank = slice.BestRank();
        if (request_.want_logprob)
          summary.model_sum = slice.SumOfExponentials(LogitOf(summary.rank));
        if (penalizes()) {
          Penalize(request_.settings, uses, first * kSliceLogits, slice);
          summary.rank = slice.BestRank();
          if (draws()) slice.Store(penalized_logits());
        }
        if (!draws()) summary.id = slice.FirstId(LogitOf(summary.rank));
        summaries_.Write(index, summary);
      });
    }
  }

  // Leaves what Draw needs: the least logit that is kept, and the kept weight of each slice.
  __device__ void FilterAndWeigh(const Team& team, Selector& selector) const {
    const uint32_t best_rank = summaries_.BestRank();
    if (!IsUsable(best_rank)) return;
    const float least_logit = LogitOf(Filter(selector, best_rank));
    if (team.is_leader() && threadIdx.x == 0) scratch_.least_logits[blockIdx.y] = least_logit;
    WeighSlices(team, KeptWeights(best_rank, least_logit));
  }

  __device__ SampleResult Pick() const {
    const uint32_t best_rank = summaries_.BestRank();
    if (!IsUsable(best_rank)) return {};
    SampleResult result{request_.forced_token};
    if (!is_forced()) result.token = draws() ? Draw(best_rank) : summaries_.BestId(best_rank);
    if (request_.want_logprob) {
      const float logit = model_logits().logits[result.token];
      result.logprob = summaries_.ModelLogSoftmax()(logit);
    }
    return result;
  }

 private:
  __device__ bool is_forced() const { return request_.forced_token != kNoToken; }
  __device__ bool penalizes() const { return !is_forced() && HasPenalty(request_.settings); }
  __device__ bool has_top_p() const { return request_.settings.top_p < 1; }
  __device__ bool has_top_k() const {
    return request_.settings.top_k > 0 && request_.settings.top_k < op_.vocabulary;
  }

  __device__ Row model_logits() const {
    return {op_.logits + int64_t{row_} * op_.vocabulary, op_.vocabulary};
  }
  __device__ float* penalized_logits() const {
    return scratch_.penalized_logits + int64_t{blockIdx.y} * teams_.slices * kSliceLogits;
  }
  __device__ Row drawn_logits() const {
    return {penalizes() ? penalized_logits() : model_logits().logits, op_.vocabulary};
  }
  __device__ Mass* slice_masses() const {
    return scratch_.slice_masses + blockIdx.y * teams_.slices;
  }

  __device__ Weigher KeptWeights(uint32_t best_rank, float least_logit) const {
    return {LogitOf(best_rank), request_.settings.temperature, least_logit,
            request_.settings.min_p};
  }

  // Returns the least rank that top-k and top-p keep.
  __device__ uint32_t Filter(Selector& selector, uint32_t best_rank) const {
    const SamplingSettings& settings = request_.settings;
    uint32_t least = kLowestRank;
    if (has_top_k()) {
      least = selector.SelectBest(
          drawn_logits(), {summaries_.RankReachedBy(settings.top_k), best_rank}, settings.top_k);
    }
    if (!has_top_p()) return least;
    // This many temperatures below the best logit, a weight rounds to 0.
    constexpr float kWeightlessDepth = 29;
    const float best = LogitOf(best_rank);
    least = max(least, RankOf(best - kWeightlessDepth * settings.temperature));
    return selector.Select(
        drawn_logits(), {least, best_rank}, Weigher(best, settings.temperature, -INFINITY, 0),
        [&](Mass total) {
          return max(__double2ull_ru(static_cast<double>(total) * settings.top_p), Mass{1});
        });
  }

  __device__ void WeighSlices(const Team& team, const Weigher& weigh) const {
    team.ForEachSlice([&](int index) {
      const Slice slice = drawn_logits().Load(index);
      Mass own = 0;
#pragma unroll
      for (const float logit : slice.logits) own += weigh(logit);
      // A lane has at most 2^43, so each part adds up over the warp within 32 bits.
      constexpr int kLowBits = 22;
      const uint32_t low = own % (1U << kLowBits);
      const uint32_t high = own >> kLowBits;
      const Mass mass = (Mass{__reduce_add_sync(kAllLanes, high)} << kLowBits) +
                        __reduce_add_sync(kAllLanes, low);
      if (threadIdx.x % kWarpSize == 0) slice_masses()[index] = mass;
    });
  }

  // Finds the slice in which the weights pass the draw, and then the token, with a thread for each.
  __device__ int Draw(uint32_t best_rank) const {
    static_assert(kSliceLogits == kThreads);
    const Weigher weigh = KeptWeights(best_rank, scratch_.least_logits[blockIdx.y]);
    const float unit = RandomUnit(request_.settings.seed, op_.DrawIndex(row_));
    const Crossing slice = FindCrossing(
        teams_.slices, [&](int index) { return slice_masses()[index]; },
        [&](Mass total) { return __umul64hi(total, unit * 0x1p64F); });
    const int first_id = slice.index * kSliceLogits;
    const Mass own = weigh(drawn_logits().At(first_id + threadIdx.x));
    const Crossing token =
        FindCrossing(kSliceLogits, [&](int) { return own; }, [&](Mass) { return slice.rest; });
    return first_id + token.index;
  }

  const SampleOp& op_;
  const Teams& teams_;
  const SampleScratch& scratch_;
  const int row_;
  const SampleRequest request_;
  const Summaries summaries_;
};

__global__ __launch_bounds__(kThreads, kBlocksForAMultiprocessor) void Sample(
    const __grid_constant__ SampleOp op, const __grid_constant__ Teams teams,
    const __grid_constant__ SampleScratch scratch) {
  __shared__ BlockCounters counters;
  AwaitEarlierKernels();
  const RowSampler sampler(op, teams, scratch);
  Team team(teams);
  Selector selector(team, scratch.histograms, counters, sampler.selects());
  team.Start(sampler.draws(), [&](Share share) { sampler.Summarize(share, counters); });
  if (sampler.draws() && team.is_member()) sampler.FilterAndWeigh(team, selector);
  if (!team.LeavesLast()) return;
  const SampleResult result = sampler.Pick();
  if (threadIdx.x == 0) op.results[teams.first_row + blockIdx.y] = result;
}

}  // namespace

void RunWithPatience(Device& device, const SampleOp& op, int patience) {
  device.Enqueue(op.rows, "starting to sample", [&](const Queue& queue) {
    const Scratch& arrays = device.scratch;
    const SampleScratch scratch{arrays[kSummaries].data(), arrays[kHistograms].data(),
                                arrays[kSliceMasses].data(), arrays[kPenalizedLogits].data(),
                                arrays[kLeastLogits].data()};
    ForEachLaunch(device, op.rows, op.vocabulary, patience,
                  [&](Grid grid, Teams teams) { Launch(queue, grid, Sample, op, teams, scratch); });
  });
}

}  // namespace sampling

template <>
void Plan(const Device& /*device*/, const RecordTokensOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const RecordTokensOp& op) {
  device.Enqueue(op.batch.tokens, "recording tokens", [&](const Queue& queue) {
    // A step's first kernel follows the copy of its inputs, and AwaitEarlierKernels is defined only
    // for kernels. So it starts as usual, and only lets the next one start early.
    const Grid grid{.blocks = dim3(CeilDiv(op.batch.tokens, sampling::kThreads)),
                    .threads = sampling::kThreads,
                    .starts_early = false};
    Launch(queue, grid, sampling::RecordTokens, op);
  });
}

template <>
void Plan(const Device& /*device*/, const SampleOp& op, ScratchSizes& sizes) {
  using namespace sampling;
  if (op.vocabulary > kMaxVocabulary) {
    sizes.Refuse(absl::InvalidArgumentError("a vocabulary on the GPU has at most " +
                                            std::to_string(kMaxVocabulary) + " tokens, got " +
                                            std::to_string(op.vocabulary)));
  }
  PlanSelection(op.rows, op.vocabulary, sizes);
  sizes.Need(kPenalizedLogits, LaunchRowsOf(op.rows) * SlicesOf(op.vocabulary) * kSliceLogits);
  sizes.Need(kSliceMasses, LaunchRowsOf(op.rows) * SlicesOf(op.vocabulary));
  sizes.Need(kLeastLogits, LaunchRowsOf(op.rows));
}

template <>
void Run(Device& device, const SampleOp& op) {
  sampling::RunWithPatience(device, op, sampling::kPatience);
}

}  // namespace bitsift::gpu
