// What a request may do to its logits, or ask of them, before a token is drawn.

#include "kernels/cuda/logits/selection.cuh"

namespace bitsift::gpu {
namespace sampling {
namespace {

// A warp takes a word of the mask, so its stores fall in one line.
__global__ void Mask(MaskOp op) {
  AwaitEarlierKernels();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  const int64_t mask = op.row_masks[blockIdx.y];
  if (mask == kNoMask || token >= op.vocabulary) return;
  const uint32_t word = op.masks[mask * MaskWords(op.vocabulary) + token / 32];
  if ((word >> token % 32 & 1) == 0)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] = -INFINITY;
}

__global__ void Bias(BiasOp op) {
  AwaitEarlierKernels();
  float* logits = op.logits + int64_t{blockIdx.x} * op.vocabulary;
  const int end = op.starts[blockIdx.x + 1];
  for (int i = op.starts[blockIdx.x] + threadIdx.x; i < end; i += kThreads) {
    logits[op.biases[i].token] += op.biases[i].bias;
  }
}

__global__ void Offset(BiasOp op) {
  AwaitEarlierKernels();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token < op.vocabulary)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] += op.offsets[blockIdx.y];
}

// One pass, after which the last block to leave writes the results.
__global__ __launch_bounds__(kThreads, kBlocksForAMultiprocessor) void Logprobs(
    const __grid_constant__ LogprobsOp op, const __grid_constant__ Teams teams,
    Summary* all_summaries) {
  AwaitEarlierKernels();
  const int64_t index = teams.first_row + blockIdx.y;
  const Row row{op.logits + index * op.vocabulary, op.vocabulary};
  const Summaries summaries(all_summaries, teams);
  Team team(teams);
  team.Start(/*meets=*/false, [&](Share share) {
    ForEachSliceOf(share, [&](int place) {
      const Slice slice = row.Load(place);
      const uint32_t rank = slice.BestRank();
      summaries.Write(place,
                      {.model_rank = rank, .model_sum = slice.SumOfExponentials(LogitOf(rank))});
    });
  });
  if (!team.LeavesLast()) return;
  const LogSoftmax log_softmax = summaries.ModelLogSoftmax();
#pragma unroll 1
  for (int i = threadIdx.x; i < op.count; i += kThreads) {
    const int32_t id = op.ids[index * op.count + i];
    op.results[index * op.count + i] = {id, log_softmax(row.logits[id])};
  }
}

// A row in which NaN reads as minus infinity, so that any logits have an order.
struct OrderedRow {
  __device__ float At(int id) const { return fmaxf(row.At(id), -INFINITY); }

  __device__ Slice Load(int index) const {
    Slice slice = row.Load(index);
#pragma unroll
    for (float& logit : slice.logits) logit = fmaxf(logit, -INFINITY);
    return slice;
  }

  Row row;
};

// How many logits are above the least that is listed, and how many equal it.
struct alignas(8) Tally {
  __device__ void Add(Tally other) {
    above += other.above;
    equal += other.equal;
  }

  __device__ Tally OfWarp() const {
    return {__reduce_add_sync(kAllLanes, above), __reduce_add_sync(kAllLanes, equal)};
  }

  int above;
  int equal;
};

constexpr ScratchArray<Tally> kTallies{{"tallies of logits"}};  // [rows][slices]

__device__ Tally TallySlice(const Slice& slice, float least) {
  Tally own{};
#pragma unroll
  for (const float logit : slice.logits) own.Add({logit > least, logit == least});
  return own.OfWarp();
}

// A row's list, and the tallies that give each id its place in it.
struct List {
  // Writes the ids of a slice. The whole warp calls it.
  __device__ void Write(const OrderedRow& row, int slice, float least) const {
    const int lane = threadIdx.x % kWarpSize;
    if (tallies[slice].above + tallies[slice].equal == 0) return;
    float logits[kLaneLogits];
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i)
      logits[i] = row.At(slice * kSliceLogits + i * kWarpSize + lane);
    Tally all{};
    Tally before{};
#pragma unroll 8
    for (int other = lane; other < slices; other += kWarpSize) {
      const Tally tally = tallies[other];
      all.Add(tally);
      if (other < slice) before.Add(tally);
    }
    const int equals_listed = count - all.OfWarp().above;
    before = before.OfWarp();

    const unsigned lower_lanes = (1U << lane) - 1;
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i) {
      const unsigned above = __ballot_sync(kAllLanes, logits[i] > least);
      const unsigned equal = __ballot_sync(kAllLanes, logits[i] == least);
      const int equals_before = before.equal + __popc(equal & lower_lanes);
      if (logits[i] > least || (logits[i] == least && equals_before < equals_listed)) {
        ids[before.above + __popc(above & lower_lanes) + min(equals_before, equals_listed)] =
            slice * kSliceLogits + i * kWarpSize + lane;
      }
      before.Add({__popc(above), __popc(equal)});
    }
  }

  int32_t* ids;  // [count]
  int count;
  Tally* tallies;  // [slices]
  int slices;
};

// The team selects the least logit that is listed, tallies each slice, and writes the ids.
__global__ __launch_bounds__(kThreads, kBlocksForAMultiprocessor) void Shortlist(
    const __grid_constant__ ShortlistOp op, const __grid_constant__ Teams teams,
    Summary* all_summaries, TeamHistograms* histograms, Tally* tallies) {
  __shared__ BlockCounters counters;
  AwaitEarlierKernels();
  const int64_t index = teams.first_row + blockIdx.y;
  const OrderedRow row{{op.logits + index * op.vocabulary, op.vocabulary}};
  const Summaries summaries(all_summaries, teams);
  Team team(teams);
  Selector selector(team, histograms, counters, /*may_select=*/true);
  team.Start(/*meets=*/true, [&](Share share) {
    ForEachSliceOf(share, [&](int slice) { summaries.Write(slice, {row.Load(slice).BestRank()}); });
  });
  if (team.is_member()) {
    const RankRange range{summaries.RankReachedBy(op.count), summaries.BestRank()};
    const float least = LogitOf(selector.SelectBest(row, range, op.count));
    const List list{op.ids + index * op.count, op.count, tallies + blockIdx.y * teams.slices,
                    teams.slices};
    team.ForEachSlice([&](int slice) {
      const Tally tally = TallySlice(row.Load(slice), least);
      if (threadIdx.x % kWarpSize == 0) list.tallies[slice] = tally;
    });
    team.Meet();
    team.ForEachSlice([&](int slice) { list.Write(row, slice, least); });
  }
  team.LeavesLast();
}

}  // namespace

void RunWithPatience(Device& device, const ShortlistOp& op, int patience) {
  device.Enqueue(int64_t{op.rows} * op.count, "shortlisting", [&](const Queue& queue) {
    ForEachLaunch(device, op.rows, op.vocabulary, patience, [&](Grid grid, Teams teams) {
      Launch(queue, grid, Shortlist, op, teams, device.scratch[kSummaries].data(),
             device.scratch[kHistograms].data(), device.scratch[kTallies].data());
    });
  });
}

}  // namespace sampling

template <>
void Plan(const Device& /*device*/, const ShortlistOp& op, ScratchSizes& sizes) {
  using namespace sampling;
  PlanSelection(op.rows, op.vocabulary, sizes);
  sizes.Need(kTallies, LaunchRowsOf(op.rows) * SlicesOf(op.vocabulary));
}

template <>
void Run(Device& device, const ShortlistOp& op) {
  sampling::RunWithPatience(device, op, sampling::kPatience);
}

template <>
void Plan(const Device& /*device*/, const MaskOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const MaskOp& op) {
  device.Enqueue(op.rows, "masking", [&](const Queue& queue) {
    const dim3 blocks(CeilDiv(op.vocabulary, sampling::kThreads), op.rows);
    Launch(queue, {blocks, sampling::kThreads}, sampling::Mask, op);
  });
}

template <>
void Plan(const Device& /*device*/, const BiasOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const BiasOp& op) {
  device.Enqueue(op.rows, "adding biases", [&](const Queue& queue) {
    if (op.offsets == nullptr) {
      Launch(queue, {dim3(op.rows), sampling::kThreads}, sampling::Bias, op);
    } else {
      const dim3 blocks(CeilDiv(op.vocabulary, sampling::kThreads), op.rows);
      Launch(queue, {blocks, sampling::kThreads}, sampling::Offset, op);
    }
  });
}

template <>
void Plan(const Device& /*device*/, const LogprobsOp& op, ScratchSizes& sizes) {
  sampling::PlanTeams(op.rows, op.vocabulary, sizes);
}

template <>
void Run(Device& device, const LogprobsOp& op) {
  using namespace sampling;
  device.Enqueue(op.rows, "finding log-probabilities", [&](const Queue& queue) {
    ForEachLaunch(device, op.rows, op.vocabulary, kPatience, [&](Grid grid, Teams teams) {
      Launch(queue, grid, Logprobs, op, teams, device.scratch[kSummaries].data());
    });
  });
}

}  // namespace bitsift::gpu
