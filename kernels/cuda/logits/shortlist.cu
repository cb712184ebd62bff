#include "kernels/cuda/logits/sample.h"
#include "kernels/cuda/logits/selection.cuh"

namespace bitsift::gpu {
namespace {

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

void LaunchShortlist(const Queue& queue, const ShortlistOp& op) {
  Shortlist<<<op.rows, kThreads, 0, queue.stream>>>(op);
}

}  // namespace bitsift::gpu
