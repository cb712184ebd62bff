#include "kernels/cuda/linear/hopper/schedule.h"

#include <algorithm>

namespace bitsift::gpu {
namespace {

// With fewer, a block would spend longer on handing over its sums than on making them.
constexpr int kLeastShare = 2;

// In steps: the last wave's time, if its tiles have `steps` and are cut into such shares. Partial
// sums take about as long as a step to write or to read, and a share that does not divide a tile
// has two of them.
int WaveCost(int steps, int share) {
  constexpr int kStepsToMeet = 2;
  if (share >= steps) return steps;
  return share + kStepsToMeet + CeilDiv(steps, share) + (steps % share == 0 ? 0 : 3);
}

// For the `tiles` that do not fill a wave of `blocks`.
int ChooseShare(const Gemm& gemm, int tiles, int blocks, int steps, bool is_only_wave) {
  const auto at_least = [](int64_t share) { return std::max<int>(share, kLeastShare); };
  const int even = at_least(CeilDiv(int64_t{tiles} * steps, blocks));
  const int splits = gemm.choice.splits;
  if (splits == kStreamK) return even;
  if (splits > 0) return at_least(CeilDiv(steps, std::min(splits, blocks / tiles)));
  // After full waves, the gain is small beside the traffic of the partial sums.
  if (!is_only_wave && 2 * tiles > blocks) return steps;
  int best = even;
  for (int parts = 1; parts <= blocks / tiles; ++parts) {
    const int share = at_least(CeilDiv(steps, parts));
    if (WaveCost(steps, share) <= WaveCost(steps, best)) best = share;
  }
  return best;
}

}  // namespace

HopperSchedule ScheduleHopperGemm(const Queue& queue, const Gemm& gemm,
                                  const SplitKWorkspace& workspace) {
  HopperSchedule schedule{.steps = gemm.operand_tiles() / kHopperStepTiles, .workspace = workspace};
  schedule.row_blocks = CeilDiv(gemm.pairs, kHopperPairs);
  const bool has_passes = gemm.passes.list != nullptr;
  const int tiles =
      schedule.row_blocks *
      (has_passes ? gemm.passes.count : CeilDiv(gemm.tokens, gemm.choice.block_tokens));
  const int blocks = queue.multiprocessors;
  // Only the device knows how many passes there are.
  const int rest = has_passes ? 0 : tiles % blocks;
  const int share =
      rest > 0 ? ChooseShare(gemm, rest, blocks, schedule.steps, rest == tiles) : schedule.steps;
  schedule.whole_tiles = share < schedule.steps ? tiles - rest : tiles;
  schedule.share = share;
  schedule.blocks =
      std::max<int>(std::min(schedule.whole_tiles, blocks),
                    CeilDiv(int64_t{tiles - schedule.whole_tiles} * schedule.steps, share));
  return schedule;
}

}  // namespace bitsift::gpu
