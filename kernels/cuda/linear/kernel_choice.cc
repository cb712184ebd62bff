#include "kernels/cuda/linear/kernel_choice.h"

#include <algorithm>
#include <optional>
#include <span>

namespace bitsift::gpu {
namespace {

struct Row {
  int least_tokens;
  GemmKernel kernel;
  int block_tokens;
};

// Dequantize + cuBLASLt first writes out every weight in 16 bits, and only a large batch earns that
// back.
constexpr Row kPortable[] = {{1, GemmKernel::kSmallBatch, 8},
                             {9, GemmKernel::kSmallBatch, 16},
                             {17, GemmKernel::kTiled, 32},
                             {33, GemmKernel::kTiled, 64},
                             {256, GemmKernel::kCublas}};
constexpr Row kHopper[] = {{1, GemmKernel::kSmallBatch, 8},
                           {9, GemmKernel::kSmallBatch, 16},
                           {17, GemmKernel::kHopper, 64},
                           {65, GemmKernel::kHopper, kMostBlockTokens},
                           {1024, GemmKernel::kCublas}};
// For batch invariance: both tiles add up each output in the same order.
constexpr Row kDeterministic[] = {{1, GemmKernel::kTiled, 32}, {33, GemmKernel::kTiled, 64}};

KernelChoice LookUp(std::span<const Row> table, int tokens, bool may_use_cublas) {
  KernelChoice choice;
  for (const Row& row : table) {
    if (tokens >= row.least_tokens && (may_use_cublas || row.kernel != GemmKernel::kCublas))
      choice = {row.kernel, row.block_tokens};
  }
  return choice;
}

// The overriding tile, if there is one and it can take the batch.
std::optional<KernelChoice> ForcedChoice(const Queue& queue, int tokens) {
  if (!queue.overrides.tile) return std::nullopt;
  const auto only_if = [](bool fits, GemmKernel kernel, int block_tokens) {
    return fits ? std::optional(KernelChoice{kernel, block_tokens}) : std::nullopt;
  };
  switch (*queue.overrides.tile) {
    // A small-batch grid has one block of tokens, and only the smaller tile can keep a lone token.
    case GemmTile::kSmallBatch8: return only_if(tokens <= 8, GemmKernel::kSmallBatch, 8);
    case GemmTile::kSmallBatch16:
      return only_if(tokens > 1 && tokens <= 16, GemmKernel::kSmallBatch, 16);
    case GemmTile::kTiled32: return KernelChoice{GemmKernel::kTiled, 32};
    case GemmTile::kTiled64: return KernelChoice{GemmKernel::kTiled, 64};
    case GemmTile::kHopper64: return only_if(queue.uses.wgmma, GemmKernel::kHopper, 64);
    // SplitKFloats has room for this tile's partial sums only above 64 tokens.
    case GemmTile::kHopper128:
      return only_if(queue.uses.wgmma && tokens > 64, GemmKernel::kHopper, kMostBlockTokens);
  }
  return std::nullopt;
}

// With fewer steps, a block of split-K would spend longer on handing over its sums than on making
// them.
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
  // SplitKWorkspace::arrivals has a count for each multiprocessor, and each unsplit block needs
  // one.
  if (grid.blocks > queue.multiprocessors) return grid.steps;
  const int64_t splits = std::min<int64_t>(queue.overrides.splits, grid.most_blocks / grid.blocks);
  return std::max<int>(CeilDiv(grid.steps, splits), kLeastSplitSteps);
}

}  // namespace

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas) {
  const GpuOptions& options = queue.options;
  const GemmType activations = HasByteKernels(codec) ? options.activations : GemmType::k16Bit;
  const bool may_use_cublas = has_cublas && activations == GemmType::k16Bit;
  const int least_cublas = queue.overrides.least_cublas_tokens;
  if (may_use_cublas && least_cublas > 0 && tokens >= least_cublas) return {GemmKernel::kCublas};
  std::span<const Row> table = queue.uses.wgmma ? kHopper : kPortable;
  if (options.deterministic) table = kDeterministic;
  KernelChoice choice = ForcedChoice(queue, tokens).value_or(LookUp(table, tokens, may_use_cublas));
  // A few tokens wait for memory, and would gain nothing from 8 bits.
  if (choice.kernel == GemmKernel::kSmallBatch || activations == GemmType::k16Bit) return choice;
  choice.type = activations;
  // mma.sync has one kernel in 8 bits, and wgmma needs a second set of sums in FP8.
  if (choice.kernel == GemmKernel::kTiled || activations == GemmType::kFp8)
    choice.block_tokens = 64;
  return choice;
}

KernelChoice ChoosePassKernel(const Queue& queue, int tokens) {
  if (queue.options.deterministic) return LookUp(kDeterministic, tokens, false);
  return LookUp(kPortable, tokens, false);
}

int ChooseSplitSteps(const Queue& queue, GemmKernel kernel, const UnsplitGrid& grid) {
  // The number of passes follows the batch, so a split that followed it would break batch
  // invariance.
  if (queue.options.deterministic && grid.has_passes) return grid.steps;
  if (queue.overrides.splits > 0 && !grid.has_passes) return ForcedSteps(queue, grid);
  return kernel == GemmKernel::kSmallBatch ? StepsToFill(queue.multiprocessors, grid)
                                           : StepsForWholeWaves(queue.multiprocessors, grid);
}

int64_t SplitKFloats(const Queue& queue, int64_t tokens) {
  constexpr int64_t kMostBlockRows = 128;  // four pairs of strips
  // ChooseSplitSteps makes at most two blocks for each multiprocessor.
  return kMostBlockRows * 2 * queue.multiprocessors * (tokens <= 64 ? 64 : kMostBlockTokens);
}

}  // namespace bitsift::gpu
