#include "kernels/cuda/linear/kernel_choice.h"

#include <algorithm>
#include <optional>
#include <span>

namespace bitsift::gpu {
namespace {

struct Row {
  int least_tokens;
  Kernel kernel;
  int block_tokens;
};

// The dense path first writes out every weight in 16 bits, and only a large batch earns that back.
constexpr Row kPortable[] = {{1, Kernel::kNarrow, 8},
                             {9, Kernel::kNarrow, 16},
                             {17, Kernel::kWide, 32},
                             {33, Kernel::kWide, 64},
                             {256, Kernel::kDense}};
constexpr Row kHopper[] = {{1, Kernel::kNarrow, 8},
                           {9, Kernel::kNarrow, 16},
                           {17, Kernel::kHopper, 64},
                           {65, Kernel::kHopper, kMostBlockTokens},
                           {1024, Kernel::kDense}};
// These two add up each output in the same order.
constexpr Row kDeterministic[] = {{1, Kernel::kWide, 32}, {33, Kernel::kWide, 64}};

KernelChoice LookUp(std::span<const Row> table, int tokens, bool may_be_dense) {
  KernelChoice choice;
  for (const Row& row : table) {
    if (tokens >= row.least_tokens && (may_be_dense || row.kernel != Kernel::kDense))
      choice = {row.kernel, row.block_tokens};
  }
  return choice;
}

// The overriding tile, if there is one and it can take the batch.
std::optional<KernelChoice> ForcedChoice(const Queue& queue, int tokens) {
  if (!queue.overrides.tile) return std::nullopt;
  const auto only_if = [](bool fits, Kernel kernel, int block_tokens) {
    return fits ? std::optional(KernelChoice{kernel, block_tokens}) : std::nullopt;
  };
  switch (*queue.overrides.tile) {
    // A narrow grid has one block of tokens, and only the smaller tile can keep a lone token.
    case LinearTile::kNarrow8: return only_if(tokens <= 8, Kernel::kNarrow, 8);
    case LinearTile::kNarrow16: return only_if(tokens > 1 && tokens <= 16, Kernel::kNarrow, 16);
    case LinearTile::kWide32: return KernelChoice{Kernel::kWide, 32};
    case LinearTile::kWide64: return KernelChoice{Kernel::kWide, 64};
    case LinearTile::kHopper64: return only_if(queue.uses.wgmma, Kernel::kHopper, 64);
    // TeamworkFloats has room for this tile's partial sums only above 64 tokens.
    case LinearTile::kHopper128:
      return only_if(queue.uses.wgmma && tokens > 64, Kernel::kHopper, kMostBlockTokens);
  }
  return std::nullopt;
}

// Fewer steps would not be worth the sums that a block hands over.
constexpr int kLeastSplitSteps = 2;

// For blocks that share a multiprocessor: enough splits to give nearly every multiprocessor one.
int StepsToFill(int multiprocessors, const UnsplitGrid& grid) {
  const int64_t wanted = CeilDiv(CeilDiv(int64_t{7} * multiprocessors, 8), grid.blocks);
  return std::max<int>(CeilDiv(grid.steps, wanted), kLeastSplitSteps);
}

// A block that has a multiprocessor to itself runs in a wave, and a few too many make another.
int StepsForWholeWaves(int multiprocessors, const UnsplitGrid& grid) {
  constexpr int kStepsToStartAndEnd = 4;
  const auto cost = [&](int split_steps) {
    const int64_t splits = CeilDiv(grid.steps, split_steps);
    return CeilDiv(grid.blocks * splits, multiprocessors) * (split_steps + kStepsToStartAndEnd) +
           splits;
  };
  int best = grid.steps;
  for (int splits = 2; grid.blocks * splits <= int64_t{2} * multiprocessors &&
                       splits * kLeastSplitSteps <= grid.steps;
       ++splits) {
    if (cost(CeilDiv(grid.steps, splits)) < cost(best)) best = CeilDiv(grid.steps, splits);
  }
  return best;
}

int ForcedSteps(const Queue& queue, const UnsplitGrid& grid) {
  // Teamwork::arrivals has a count for each multiprocessor, and each unsplit block needs one.
  if (grid.blocks > queue.multiprocessors) return grid.steps;
  const int64_t splits = std::min<int64_t>(queue.overrides.splits, grid.most_blocks / grid.blocks);
  return std::max<int>(CeilDiv(grid.steps, splits), kLeastSplitSteps);
}

}  // namespace

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas) {
  const GpuOptions& options = queue.options;
  const GemmType activations = HasByteKernels(codec) ? options.activations : GemmType::k16Bit;
  const bool may_be_dense = has_cublas && activations == GemmType::k16Bit;
  const int least_dense = queue.overrides.least_dense_tokens;
  if (may_be_dense && least_dense > 0 && tokens >= least_dense) return {Kernel::kDense};
  std::span<const Row> table = queue.uses.wgmma ? kHopper : kPortable;
  if (options.deterministic) table = kDeterministic;
  KernelChoice choice = ForcedChoice(queue, tokens).value_or(LookUp(table, tokens, may_be_dense));
  // A few tokens wait for memory, and would gain nothing from 8 bits.
  if (choice.kernel == Kernel::kNarrow || activations == GemmType::k16Bit) return choice;
  choice.activations = activations;
  // mma.sync has one kernel in 8 bits, and wgmma needs a second set of sums in FP8.
  if (choice.kernel == Kernel::kWide || activations == GemmType::kFp8) choice.block_tokens = 64;
  return choice;
}

KernelChoice ChoosePassKernel(const Queue& queue, int tokens) {
  if (queue.options.deterministic) return LookUp(kDeterministic, tokens, false);
  return LookUp(kPortable, tokens, false);
}

int ChooseSplitSteps(const Queue& queue, Kernel kernel, const UnsplitGrid& grid) {
  // The number of passes follows the batch.
  if (queue.options.deterministic && grid.has_passes) return grid.steps;
  if (queue.overrides.splits > 0 && !grid.has_passes) return ForcedSteps(queue, grid);
  return kernel == Kernel::kNarrow ? StepsToFill(queue.multiprocessors, grid)
                                   : StepsForWholeWaves(queue.multiprocessors, grid);
}

}  // namespace bitsift::gpu
