// What a request may do to its logits, or ask of them, before a token is drawn.

#include "kernels/cuda/logits/selection.cuh"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

constexpr int kSteeringThreads = 256;

// A warp takes a word of the mask, so its stores fall in one line.
__global__ void Mask(MaskOp op) {
  const int token = blockIdx.x * kSteeringThreads + threadIdx.x;
  const int64_t mask = op.row_masks[blockIdx.y];
  if (mask == kNoMask || token >= op.vocabulary) return;
  const uint32_t word = op.masks[mask * MaskWords(op.vocabulary) + token / 32];
  if ((word >> token % 32 & 1) == 0)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] = -INFINITY;
}

__global__ void Bias(BiasOp op) {
  float* logits = op.logits + int64_t{blockIdx.x} * op.vocabulary;
  const int end = op.starts[blockIdx.x + 1];
  for (int i = op.starts[blockIdx.x] + threadIdx.x; i < end; i += kSteeringThreads) {
    logits[op.biases[i].token] += op.biases[i].bias;
  }
}

__global__ void Offset(BiasOp op) {
  const int token = blockIdx.x * kSteeringThreads + threadIdx.x;
  if (token < op.vocabulary)
    op.logits[int64_t{blockIdx.y} * op.vocabulary + token] += op.offsets[blockIdx.y];
}

static_assert(kMaxShortlist <= selection::kThreads);

// A block takes a row.
__global__ __launch_bounds__(selection::kThreads) void Logprobs(LogprobsOp op) {
  const selection::Row row{op.logits + int64_t{blockIdx.x} * op.vocabulary, op.vocabulary};
  uint32_t rank = 0;
  row.ForEach([&](int, float logit) { rank = max(rank, RankOf(logit)); });
  const float best = selection::LogitOf(BlockReduce(rank, Max()));
  float total = 0;
  row.ForEach([&](int, float logit) { total += expf(logit - best); });
  total = BlockReduce(total, Sum());
  if (threadIdx.x >= op.count) return;
  const int index = blockIdx.x * op.count + threadIdx.x;
  op.results[index] = {op.ids[index], row.logits[op.ids[index]] - best - logf(total)};
}

using namespace selection;

// How many logits are above the least that is listed, and how many equal it.
struct Tally {
  int above = 0;
  int equal = 0;
};

// A block takes a row. Each warp has a piece of it, counts what that holds, and after learning the
// counts of the pieces before, writes its ids.
__global__ __launch_bounds__(kThreads) void Shortlist(ShortlistOp op) {
  __shared__ Histogram histogram;
  __shared__ int2 of_warps[kWarpSize];
  const Row row{op.logits + int64_t{blockIdx.x} * op.vocabulary, op.vocabulary};
  const uint32_t least = RankOf(SelectLogit(
      row, histogram, [](float) { return Mass{1}; },
      [&](Mass) { return static_cast<Mass>(op.count); }));

  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int piece = (row.size + kWarpSize - 1) / kWarpSize;
  const int end = min((warp + 1) * piece, row.size);
  Tally own;
  row.Visit<kWarpSize>(warp * piece + lane, end, [&](int, float logit) {
    own.above += RankOf(logit) > least ? 1 : 0;
    own.equal += RankOf(logit) == least ? 1 : 0;
  });
  own = {WarpReduce(own.above, Sum()), WarpReduce(own.equal, Sum())};
  if (lane == 0) of_warps[warp] = {own.above, own.equal};
  __syncthreads();

  const int2 other = of_warps[lane];
  const int equals_listed = op.count - WarpReduce(other.x, Sum());
  Tally before{WarpReduce(lane < warp ? other.x : 0, Sum()),
               WarpReduce(lane < warp ? other.y : 0, Sum())};
  const unsigned lower_lanes = (1U << lane) - 1;
  for (int first = warp * piece; first < end; first += kWarpSize) {
    const int id = first + lane;
    const uint32_t rank = id < end ? RankOf(row.logits[id]) : 0;
    const unsigned above = __ballot_sync(kAllLanes, rank > least);
    const unsigned equal = __ballot_sync(kAllLanes, rank == least);
    const int equals_before = before.equal + __popc(equal & lower_lanes);
    if (rank > least || (rank == least && equals_before < equals_listed)) {
      const int place =
          before.above + __popc(above & lower_lanes) + min(equals_before, equals_listed);
      op.ids[blockIdx.x * op.count + place] = id;
    }
    before = {before.above + __popc(above), before.equal + __popc(equal)};
  }
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const ShortlistOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const ShortlistOp& op) {
  device.Enqueue(op.rows, "shortlisting", [&](const Queue& queue) {
    Shortlist<<<op.rows, kThreads, 0, queue.stream>>>(op);
  });
}

template <>
void Plan(const Device& /*device*/, const MaskOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const MaskOp& op) {
  device.Enqueue(op.rows, "masking", [&](const Queue& queue) {
    const dim3 blocks(CeilDiv(op.vocabulary, kSteeringThreads), op.rows);
    Mask<<<blocks, kSteeringThreads, 0, queue.stream>>>(op);
  });
}

template <>
void Plan(const Device& /*device*/, const BiasOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const BiasOp& op) {
  device.Enqueue(op.rows, "adding biases", [&](const Queue& queue) {
    if (op.offsets == nullptr) {
      Bias<<<op.rows, kSteeringThreads, 0, queue.stream>>>(op);
    } else {
      const dim3 blocks(CeilDiv(op.vocabulary, kSteeringThreads), op.rows);
      Offset<<<blocks, kSteeringThreads, 0, queue.stream>>>(op);
    }
  });
}

template <>
void Plan(const Device& /*device*/, const LogprobsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const LogprobsOp& op) {
  device.Enqueue(op.rows, "finding log-probabilities", [&](const Queue& queue) {
    Logprobs<<<op.rows, selection::kThreads, 0, queue.stream>>>(op);
  });
}

}  // namespace bitsift::gpu
