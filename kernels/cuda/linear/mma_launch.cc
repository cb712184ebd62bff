#include "kernels/cuda/linear/mma_launch.h"

#include <algorithm>
#include <numeric>

namespace bitsift::gpu {
namespace {

// With what the kernels declare themselves.
constexpr int kReservedSharedBytes = kDriverSharedBytes + 512;
// Each block reads all of a resident input, so a longer one is better prepared once.
constexpr int kMostResidentColumns = 1 << 15;
// With fewer steps, a block of split-K would spend longer on handing over its sums than on making
// them.
constexpr int kLeastSplitSteps = 2;

// Whether the small-batch kernel can make the operands, as it can for every GEMM of a Llama.
bool HasSimpleInputs(const Gemm& gemm) {
  const Inputs& inputs = gemm.inputs;
  const auto is_aligned = [](const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
  };
  return gemm.matrices[0].input_map.empty() && inputs.norm.kind != NormKind::kLayer &&
         inputs.norm.bias == nullptr && inputs.columns % 4 == 0 && is_aligned(inputs.values) &&
         is_aligned(inputs.norm.weight);
}

// The rows of the input of a single token, or 0 if each block cannot prepare them as one.
int ResidentRows(const Gemm& gemm) {
  const Inputs& inputs = gemm.inputs;
  if (gemm.tokens > 1 && !gemm.passes.of_one_token) return 0;
  const int rows = inputs.rows != nullptr ? 1 : gemm.tokens;
  if (rows > 1 && (inputs.norm.kind != NormKind::kNone || inputs.columns % kTileColumns != 0))
    return 0;
  return int64_t{rows} * inputs.columns <= kMostResidentColumns ? rows : 0;
}

// For blocks that share a multiprocessor: enough splits to give nearly every multiprocessor one.
int SplitsToFill(int multiprocessors, int64_t blocks) {
  return CeilDiv(CeilDiv(int64_t{7} * multiprocessors, 8), blocks);
}

// A block that has a multiprocessor to itself runs in a wave, and a few too many make another.
int SplitsForWholeWaves(int multiprocessors, int64_t blocks, int steps) {
  constexpr int kStepsToStartAndEnd = 4;
  const auto cost = [&](int splits) {
    return CeilDiv(blocks * splits, multiprocessors) *
               (CeilDiv(steps, splits) + kStepsToStartAndEnd) +
           splits;
  };
  int best = 1;
  for (int splits = 2; blocks * splits <= int64_t{2} * multiprocessors; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

// For so many block tiles, each of so many steps.
int ChooseSplits(const Queue& queue, const Gemm& gemm, int64_t blocks, int steps) {
  // The number of passes follows the batch, so a split that followed it would break batch
  // invariance.
  if (queue.options.deterministic && gemm.passes.list != nullptr) return 1;
  int splits = gemm.choice.splits;
  if (splits == 0) {
    splits = gemm.choice.kernel == GemmKernel::kSmallBatch
                 ? SplitsToFill(queue.multiprocessors, blocks)
                 : SplitsForWholeWaves(queue.multiprocessors, blocks, steps);
  }
  // The workspace has room for no more.
  const int64_t most = int64_t{2} * queue.multiprocessors / blocks;
  return std::max<int>(std::min<int64_t>({splits, most, steps / kLeastSplitSteps}), 1);
}

// As few blocks as take the tiles in equally many turns. One for each multiprocessor leaves room
// for the next kernel to start, and is enough unless it leaves too many of them idle.
int PersistentBlocks(const Queue& queue, const Gemm& gemm, int64_t tiles) {
  const auto blocks = [&](int occupancy) {
    return CeilDiv(tiles, CeilDiv(tiles, int64_t{occupancy} * queue.multiprocessors));
  };
  if (gemm.choice.occupancy > 0) return blocks(gemm.choice.occupancy);
  return blocks(8 * blocks(1) >= int64_t{7} * queue.multiprocessors ? 1 : 2);
}

void DivideWork(const Queue& queue, int block_tokens, const Gemm& gemm, MmaLaunch& launch) {
  const int teams = kBlockWarps / BlockPairs(block_tokens);
  const int passes =
      gemm.passes.list != nullptr ? gemm.passes.count : CeilDiv(gemm.tokens, block_tokens);
  launch.row_blocks = CeilDiv(gemm.pairs, BlockPairs(block_tokens));
  if (gemm.combines()) {
    const int steps = CeilDiv(int64_t{passes} * gemm.tiles(), teams);
    launch.blocks = dim3(launch.row_blocks, ChooseSplits(queue, gemm, launch.row_blocks, steps));
    return;
  }
  const int64_t tiles = int64_t{launch.row_blocks} * passes;
  launch.items = tiles;
  const int steps = CeilDiv(gemm.tiles(), teams);
  launch.team_tiles = CeilDiv(steps, ChooseSplits(queue, gemm, tiles, steps));
  const int splits = CeilDiv(steps, launch.team_tiles);
  const bool persists = gemm.choice.kernel == GemmKernel::kSmallBatch && splits == 1;
  launch.blocks = dim3(persists ? PersistentBlocks(queue, gemm, tiles) : tiles, splits);
}

// With the longest ring that leaves room for a second block, or else with the longest that fits.
// Returns whether any does.
bool LayOutSharedMemory(const Queue& queue, const MmaShape& shape, const Gemm& gemm,
                        MmaLaunch& launch) {
  const bool is_tiled = gemm.choice.kernel == GemmKernel::kTiled;
  const int token_bytes = TileOperandBytes(gemm.choice.type);
  // Only a team of several warps stages its operands.
  const int pairs = BlockPairs(shape.tokens);
  const int staged_tokens = pairs > 1 ? kBlockWarps / pairs * shape.tokens : 0;
  launch.stage_bytes = shape.weight_bytes + staged_tokens * token_bytes;
  // The padding puts the sums of two warps, which a warp loads at once, in different banks.
  launch.warp_sum_bytes = (launch.held_tokens * kTokenSumFloats + kStripRows) * sizeof(float);
  const uint32_t sums_bytes = kBlockWarps * launch.warp_sum_bytes;
  for (int blocks = is_tiled ? 1 : 2; blocks > 0; --blocks) {
    for (const int stages : kRingStages) {
      launch.stages = stages;
      launch.ring_bytes = stages * launch.stage_bytes;
      launch.resident_start = shape.stages_start + launch.ring_bytes;
      const uint32_t end = launch.resident_start + gemm.resident_rows * gemm.tiles() * token_bytes;
      // A tiled block has only one segment, and so is done with its stages when it has sums.
      launch.sums_start = is_tiled ? 0 : end;
      launch.shared_bytes = std::max(end, launch.sums_start + sums_bytes);
      if (int64_t{launch.shared_bytes} + kReservedSharedBytes <= queue.shared_bytes / blocks)
        return true;
    }
  }
  return false;
}

// The blocks that prepare a resident input together.
int ResidentCluster(const Queue& queue, const Gemm& gemm, const MmaLaunch& launch) {
  if (!queue.uses.clusters) return 1;
  return std::gcd<int, int>(launch.blocks.x, gemm.choice.cluster > 0 ? gemm.choice.cluster : 4);
}

}  // namespace

GemmGrid GridOfMmaGemm(const Queue& queue, const Gemm& gemm) {
  MmaLaunch launch;
  DivideWork(queue, gemm.choice.block_tokens, gemm, launch);
  const bool is_resident = gemm.choice.kernel == GemmKernel::kSmallBatch && gemm.tokens == 1;
  return {static_cast<int>(launch.blocks.x * launch.blocks.y),
          launch.blocks.y > 1 ? launch.team_tiles : 0,
          is_resident ? ResidentCluster(queue, gemm, launch) : 1};
}

MmaLaunch PrepareMmaLaunch(const Queue& queue, const MmaShape& shape,
                           const SplitKWorkspace& workspace, Gemm& gemm) {
  MmaLaunch launch{.workspace = workspace};
  const int pass_tokens = gemm.passes.list != nullptr ? gemm.passes.most_tokens : gemm.tokens;
  launch.held_tokens = shape.tokens == kMmaTokens ? pass_tokens : shape.tokens;
  launch.scale_units = gemm.format.group_size % kTileColumns == 0 ? kTileUnits : 1;
  DivideWork(queue, shape.tokens, gemm, launch);

  const bool prepares = gemm.choice.kernel == GemmKernel::kSmallBatch && HasSimpleInputs(gemm);
  if (prepares && shape.tokens == kMmaTokens) gemm.resident_rows = ResidentRows(gemm);
  if (!LayOutSharedMemory(queue, shape, gemm, launch)) {
    gemm.resident_rows = 0;
    CHECK(LayOutSharedMemory(queue, shape, gemm, launch));
  }
  launch.input_quads = std::max(gemm.resident_rows, 1) * gemm.inputs.columns / 4;
  launch.padding_quads = (gemm.tiles() * kTileColumns - gemm.inputs.columns) / 4;

  // A block prepares its tokens one after another, so more than a few need a kernel of their own.
  const int64_t most_tokens = std::max<int64_t>(int64_t{2} * launch.blocks.x * launch.blocks.y, 16);
  if (gemm.resident_rows > 0) {
    gemm.preparer = Preparer::kEveryBlock;
    launch.cluster = ResidentCluster(queue, gemm, launch);
  } else if (prepares && gemm.tokens <= most_tokens) {
    gemm.preparer = Preparer::kFirstBlocks;
  } else {
    LaunchPrepareOperands(queue, gemm);
    gemm.passes.are_settled = true;
  }
  return launch;
}

}  // namespace bitsift::gpu
