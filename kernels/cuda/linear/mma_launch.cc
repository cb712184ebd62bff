#include "kernels/cuda/linear/mma_launch.h"

#include <algorithm>
#include <bit>

namespace bitsift::gpu {
namespace {

// With what the kernels declare themselves.
constexpr int kReservedSharedBytes = kDriverSharedBytes + 512;
// Each block reads all of a resident input, so a longer one is better prepared once.
constexpr int kMostResidentColumns = 1 << 15;
// With fewer steps, a block of split-K would spend longer on handing over its sums than on making
// them.
constexpr int kLeastSplitSteps = 2;

// The rows of the input of a single token, or 0 if each block cannot prepare them as one.
int ResidentRows(const Gemm& gemm) {
  const Inputs& inputs = gemm.inputs;
  if (gemm.tokens > 1 && !gemm.passes.of_one_token) return 0;
  const int rows = inputs.rows != nullptr ? 1 : gemm.tokens;
  if (rows > 1 && (inputs.norm.kind != NormKind::kNone || inputs.columns % kTileColumns != 0))
    return 0;
  return int64_t{rows} * inputs.columns <= kMostResidentColumns ? rows : 0;
}

// For the small-batch kernel: as many splits as have a multiprocessor each, if that saves more than
// handing over the sums takes, which is about eight steps of 4-bit weights.
int SplitsToFill(int multiprocessors, int64_t blocks, int steps, int bits) {
  constexpr int kStepBitsToHandOver = 8 * 4;
  const int splits = std::max<int64_t>(multiprocessors / blocks, 1);
  return (steps - CeilDiv(steps, splits)) * std::max(bits, 4) > kStepBitsToHandOver ? splits : 1;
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
    splits =
        gemm.choice.kernel == GemmKernel::kSmallBatch
            ? SplitsToFill(queue.multiprocessors, blocks, steps, InfoOf(gemm.format.codec).bits)
            : SplitsForWholeWaves(queue.multiprocessors, blocks, steps);
  }
  // The workspace has room for no more.
  const int64_t most = int64_t{2} * queue.multiprocessors / blocks;
  return std::max<int>(std::min<int64_t>({splits, most, steps / kLeastSplitSteps}), 1);
}

// One for each multiprocessor, unless too many of those would idle in the last turn. Then up to
// two, but as few as take equally many turns.
int PersistentBlocks(const Queue& queue, const Gemm& gemm, int64_t items) {
  const int64_t slots = RoundUp(items, queue.multiprocessors);
  const int occupancy = gemm.choice.occupancy > 0 ? gemm.choice.occupancy
                        : 8 * items >= 7 * slots  ? 1
                                                  : 2;
  if (occupancy == 1) return std::min<int64_t>(items, queue.multiprocessors);
  return CeilDiv(items, CeilDiv(items, int64_t{2} * queue.multiprocessors));
}

void DivideWork(const Queue& queue, int block_tokens, const Gemm& gemm, MmaLaunch& launch) {
  const int teams = kBlockWarps / BlockPairs(block_tokens);
  const int passes =
      gemm.passes.list != nullptr ? gemm.passes.count : CeilDiv(gemm.tokens, block_tokens);
  launch.row_blocks = CeilDiv(gemm.pairs, BlockPairs(block_tokens));
  if (gemm.combines()) {
    const int steps = CeilDiv(int64_t{passes} * gemm.tiles(), teams);
    launch.blocks = dim3(launch.row_blocks, ChooseSplits(queue, gemm, launch.row_blocks, steps));
    launch.release_steps = steps / launch.blocks.y * 2 / 3;
    return;
  }
  const int64_t tiles = int64_t{launch.row_blocks} * passes;
  launch.items = tiles;
  const int steps = CeilDiv(gemm.tiles(), teams);
  launch.block_tiles = teams * CeilDiv(steps, ChooseSplits(queue, gemm, tiles, steps));
  const int splits = CeilDiv(gemm.tiles(), launch.block_tiles);
  const bool persists = gemm.choice.kernel == GemmKernel::kSmallBatch && splits == 1;
  launch.blocks = dim3(persists ? PersistentBlocks(queue, gemm, tiles) : tiles, splits);
  launch.keeps_items_whole = gemm.passes.may_share_slices && tiles > launch.blocks.x;
  launch.round_bits = std::countr_zero<unsigned>(teams);
  // The next kernel's first weights would compete with these, but it takes a while to start.
  launch.release_steps = CeilDiv(tiles, launch.blocks.x) * launch.block_tiles / teams * 2 / 3;
}

struct Fit {
  int blocks = 1;  // on a multiprocessor
  int least_stages = 2;
  int most_stages = kMostStages;
};

// With the longest ring that fits. Returns whether any does.
bool LayOutSharedMemory(const Queue& queue, const MmaShape& shape, const Gemm& gemm, const Fit& fit,
                        MmaLaunch& launch) {
  const bool is_tiled = gemm.choice.kernel == GemmKernel::kTiled;
  const int pairs = BlockPairs(shape.tokens);
  const int teams = kBlockWarps / pairs;
  const int staged_tokens = launch.resident_bytes > 0 ? 0 : teams * launch.held_tokens;
  launch.stage_bytes = shape.weight_bytes + staged_tokens * TileOperandBytes(gemm.choice.type);
  // The padding puts the sums of two warps, which a warp loads at once, in different banks.
  launch.warp_sum_bytes = (launch.held_tokens * kTokenSumFloats + kStripRows) * sizeof(float);
  const unsigned round_items =
      std::clamp<int>(CeilDiv(launch.items, launch.blocks.x), 1, 1 << launch.round_bits);
  const uint32_t sums_bytes = (teams + round_items - 1) * pairs * launch.warp_sum_bytes;
  const uint32_t plans_bytes =
      PlansAhead(shape.tokens) ? std::bit_ceil(round_items) * kStripRows * kFinishPlanBytes : 0;
  for (launch.stages = fit.most_stages; launch.stages >= fit.least_stages; --launch.stages) {
    launch.ring_bytes = launch.stages * launch.stage_bytes;
    launch.resident_start = shape.stages_start + launch.ring_bytes;
    launch.plans_start = launch.resident_start + launch.resident_bytes;
    // A tiled block has only one segment, and so is done with its stages when it has sums.
    launch.sums_start = is_tiled ? 0 : launch.plans_start + plans_bytes;
    launch.shared_bytes = std::max(launch.plans_start, launch.sums_start + sums_bytes);
    if (int64_t{launch.shared_bytes} + kReservedSharedBytes <= queue.shared_bytes / fit.blocks)
      return true;
  }
  return false;
}

// Decides whether the operands are resident, and lays out the rest around them.
void PlaceOperands(const Queue& queue, const MmaShape& shape, Gemm& gemm, MmaLaunch& launch) {
  const auto fits = [&](const Fit& fit) {
    return LayOutSharedMemory(queue, shape, gemm, fit, launch);
  };
  const int blocks = launch.blocks.x;
  const bool is_small = gemm.choice.kernel == GemmKernel::kSmallBatch;
  const uint32_t row_bytes = gemm.tiles() * TileOperandBytes(gemm.choice.type);
  if (shape.tokens == kMmaTokens && HasSimpleInputs(gemm)) gemm.resident_rows = ResidentRows(gemm);
  if (gemm.resident_rows > 0) {
    launch.resident_bytes = gemm.resident_rows * row_bytes;
    if (fits({.blocks = 2}) || fits({})) return;
  } else if (shape.tokens == kMmaTokens && gemm.passes.list == nullptr && launch.items > blocks) {
    // Staging them would copy them for each item. The padding puts two tokens in different banks.
    launch.resident_stride = row_bytes + 64;
    launch.resident_bytes = gemm.tokens * launch.resident_stride;
    if (fits({.blocks = 2, .least_stages = 4})) return;
    if (blocks <= queue.multiprocessors && fits({.least_stages = 4, .most_stages = 6})) return;
  }
  gemm.resident_rows = launch.resident_bytes = launch.resident_stride = 0;
  if (is_small && fits({.blocks = 2})) return;
  // Shorter rounds have fewer sums.
  while (!fits({})) CHECK(launch.round_bits-- > 0);
}

// Blocks that start early go wherever there is room, and two on one multiprocessor take twice as
// long while another idles. Just over half of the shared memory keeps them apart.
void KeepBlocksApart(const Queue& queue, MmaLaunch& launch) {
  const int blocks = launch.blocks.x * launch.blocks.y;
  if (!queue.uses.dependent_launch || blocks <= queue.multiprocessors / 2 ||
      blocks > queue.multiprocessors)
    return;
  const uint32_t half = queue.shared_bytes / 2 - kDriverSharedBytes;
  launch.shared_bytes = std::max(launch.shared_bytes, half + 1);
}

}  // namespace

GemmGrid GridOfMmaGemm(const Queue& queue, const Gemm& gemm) {
  MmaLaunch launch;
  DivideWork(queue, gemm.choice.block_tokens, gemm, launch);
  return {static_cast<int>(launch.blocks.x * launch.blocks.y),
          launch.blocks.y > 1 ? launch.block_tiles : 0};
}

MmaLaunch PrepareMmaLaunch(const Queue& queue, const MmaShape& shape,
                           const SplitKWorkspace& workspace, Gemm& gemm) {
  MmaLaunch launch{.workspace = workspace};
  const int pass_tokens = gemm.passes.list != nullptr ? gemm.passes.most_tokens : gemm.tokens;
  launch.held_tokens = shape.tokens == kMmaTokens ? pass_tokens : shape.tokens;
  launch.scale_units = gemm.format.group_size % kTileColumns == 0 ? kTileUnits : 1;
  DivideWork(queue, shape.tokens, gemm, launch);

  const bool prepares = gemm.choice.kernel == GemmKernel::kSmallBatch && HasSimpleInputs(gemm);
  PlaceOperands(queue, shape, gemm, launch);
  KeepBlocksApart(queue, launch);
  launch.input_quads = std::max(gemm.resident_rows, 1) * gemm.inputs.columns / 4;
  launch.padding_quads = (gemm.tiles() * kTileColumns - gemm.inputs.columns) / 4;

  // A block prepares its tokens one after another, so more than a few need a kernel of their own.
  const int64_t most_tokens = std::max<int64_t>(int64_t{2} * launch.blocks.x * launch.blocks.y, 16);
  if (gemm.resident_rows > 0) {
    gemm.preparer = Preparer::kEveryBlock;
  } else if (prepares && gemm.tokens <= most_tokens) {
    gemm.preparer = Preparer::kFirstBlocks;
  } else {
    LaunchPrepareOperands(queue, gemm);
    gemm.passes.are_settled = true;
  }
  return launch;
}

}  // namespace bitsift::gpu
