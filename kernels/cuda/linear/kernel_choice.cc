#include "kernels/cuda/linear/kernel_choice.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/linear/hopper/schedule.h"
#include "kernels/cuda/weights/common_formats.h"

namespace bitsift::gpu {
namespace {

constexpr int kMostRouterRows = 512;

GemmType TypeOf(const Queue& queue, const GemmShape& shape) {
  // A few tokens wait for memory, and would gain nothing from 8 bits.
  const bool is_small = shape.tokens <= kMostSmallBatchTokens && !queue.options.deterministic;
  return HasByteKernels(shape.format.codec) && !is_small ? queue.options.activations
                                                         : GemmType::k16Bit;
}

// Whether the build has a kernel in all its tile sizes, and not only in those of 64 and 128 tokens.
bool HasAllTiles(const Queue& queue, const GemmShape& shape) {
  return IsCommon(shape.format) && TypeOf(queue, shape) == GemmType::k16Bit;
}

// The smallest tile that holds the tokens, or the largest.
int TileFor(int tokens, int least, int most) {
  return std::clamp<int>(std::bit_ceil<unsigned>(tokens), least, most);
}

KernelChoice SmallestFused(const Queue& queue, int tokens, bool has_all_tiles) {
  const bool deterministic = queue.options.deterministic;
  if (tokens <= kMostSmallBatchTokens && !deterministic)
    return {GemmKernel::kSmallBatch, TileFor(tokens, 8, kMostSmallBatchTokens)};
  const int least = has_all_tiles ? 32 : 64;
  // For batch invariance: both of these tiles add up each output in the same order.
  if (deterministic || !queue.uses.wgmma) return {GemmKernel::kTiled, TileFor(tokens, least, 64)};
  return {GemmKernel::kHopper, TileFor(tokens, least, has_all_tiles ? kMostBlockTokens : 128)};
}

// The largest tile decodes each weight half as often, unless it is half empty or leaves
// multiprocessors without a tile.
bool SuitsLargestTile(const Queue& queue, const GemmShape& shape) {
  const int64_t blocks = CeilDiv(shape.tokens, kMostBlockTokens);
  return 4 * blocks * CeilDiv(shape.rows, kHopperRows) >= int64_t{3} * queue.multiprocessors &&
         7 * blocks * kMostBlockTokens <= 8 * RoundUp(shape.tokens, kMostBlockTokens / 2);
}

// Dequantize + cuBLASLt first writes out every weight, and only a large batch earns that back.
bool SuitsCublas(const Queue& queue, const GemmShape& shape) {
  if (!queue.uses.cublaslt || queue.options.deterministic) return false;
  if (!queue.uses.wgmma) return shape.tokens >= 256;
  return shape.tokens >= 1024 && !HasAllTiles(queue, shape);
}

void AddSmallBatchCandidates(const Queue& queue, const GemmShape& shape,
                             std::vector<KernelChoice>& list) {
  const KernelChoice plain = SmallestFused(queue, shape.tokens, true);
  const int64_t tiles = CeilDiv(shape.rows, int64_t{plain.block_tokens} / 8 * kPairRows);
  for (const int splits : {1, 2, 4}) {
    if (tiles * splits <= int64_t{2} * queue.multiprocessors)
      list.push_back({plain.kernel, plain.block_tokens, splits, /*occupancy=*/2});
  }
  if (tiles > queue.multiprocessors) list.push_back({plain.kernel, plain.block_tokens, 1, 1});
  if (tiles > int64_t{2} * queue.multiprocessors)
    list.push_back({plain.kernel, plain.block_tokens, 1, 2});
}

void AddHopperCandidates(const Queue& queue, const GemmShape& shape,
                         std::vector<KernelChoice>& list) {
  const bool all = HasAllTiles(queue, shape);
  const int least = all ? 16 : 64;
  const int largest = TileFor(shape.tokens, least, all ? kMostBlockTokens : 128);
  for (int tile = largest; tile >= std::max(largest / 2, std::min(largest, 64)); tile /= 2) {
    const int64_t tiles = CeilDiv(shape.rows, kHopperRows) * CeilDiv(shape.tokens, tile);
    for (const int splits : {1, 2, 4, kStreamK}) {
      if (splits <= 1 || tiles * splits <= queue.multiprocessors)
        list.push_back({GemmKernel::kHopper, tile, splits});
    }
  }
}

void AddTiledCandidates(const Queue& queue, const GemmShape& shape,
                        std::vector<KernelChoice>& list) {
  const int largest = TileFor(shape.tokens, HasAllTiles(queue, shape) ? 32 : 64, 64);
  const int64_t tiles =
      CeilDiv(shape.rows, int64_t{4} * kPairRows) * CeilDiv(shape.tokens, largest);
  for (const int splits : {1, 2, 3, 4, 8}) {
    if (splits == 1 || tiles * splits <= int64_t{2} * queue.multiprocessors)
      list.push_back({GemmKernel::kTiled, largest, splits});
  }
  if (largest == 64 && shape.tokens <= 128 && HasAllTiles(queue, shape))
    list.push_back({GemmKernel::kTiled, 32});
}

}  // namespace

std::string NameOf(const KernelChoice& choice) {
  constexpr std::array kNames = {"smallbatch", "tiled", "hopper", "cublas"};
  std::string name = kNames[static_cast<int>(choice.kernel)];
  if (choice.block_tokens > 0) absl::StrAppend(&name, choice.block_tokens);
  if (choice.splits == kStreamK) name += "/stream-k";
  if (choice.splits > 0) absl::StrAppend(&name, "/splits=", choice.splits);
  if (choice.occupancy > 0) absl::StrAppend(&name, "/occupancy=", choice.occupancy);
  return name;
}

KernelChoice BuiltInChoice(const Queue& queue, const GemmShape& shape) {
  KernelChoice choice = SmallestFused(queue, shape.tokens, HasAllTiles(queue, shape));
  if (choice.block_tokens == kMostBlockTokens && !SuitsLargestTile(queue, shape))
    choice.block_tokens /= 2;
  if (SuitsCublas(queue, shape)) choice = {GemmKernel::kCublas};
  choice.type = TypeOf(queue, shape);
  return choice;
}

std::vector<KernelChoice> Candidates(const Queue& queue, const GemmShape& shape) {
  std::vector<KernelChoice> list = {BuiltInChoice(queue, shape)};
  if (queue.options.deterministic) return list;
  if (shape.tokens <= kMostSmallBatchTokens) AddSmallBatchCandidates(queue, shape, list);
  // With more than 8 tokens, the small-batch kernel reads as many operands as weights.
  // Only that kernel also routes, and other GEMMs of so few rows take little time.
  const bool may_route = shape.tokens <= kMostSmallBatchTokens && shape.rows <= kMostRouterRows;
  if (shape.tokens > 8 && !may_route)
    (queue.uses.wgmma ? AddHopperCandidates : AddTiledCandidates)(queue, shape, list);
  if (queue.uses.cublaslt && shape.tokens >= kLeastCublasTokens &&
      list[0].kernel != GemmKernel::kCublas)
    list.push_back({GemmKernel::kCublas});
  for (KernelChoice& choice : list) choice.type = list[0].type;
  return list;
}

std::optional<KernelChoice> Adapted(const Queue& queue, const GemmShape& shape,
                                    KernelChoice choice) {
  choice.type = TypeOf(queue, shape);
  const int tile = choice.block_tokens;
  const bool has_tile = HasAllTiles(queue, shape) || tile == 64 || tile == 128;
  bool can_run = false;
  switch (choice.kernel) {
    case GemmKernel::kSmallBatch: can_run = shape.tokens <= tile; break;
    case GemmKernel::kTiled: can_run = has_tile; break;
    // SplitKFloats has room for no larger tile.
    case GemmKernel::kHopper:
      can_run = has_tile && queue.uses.wgmma && tile <= TileFor(shape.tokens, 64, kMostBlockTokens);
      break;
    case GemmKernel::kCublas:
      can_run = queue.uses.cublaslt && shape.tokens >= kLeastCublasTokens;
      break;
  }
  return can_run ? std::optional(choice) : std::nullopt;
}

KernelChoice ChoosePassKernel(const Queue& queue, int tokens) {
  const KernelChoice choice = SmallestFused(queue, tokens, true);
  if (choice.kernel != GemmKernel::kHopper) return choice;
  return {GemmKernel::kTiled, TileFor(tokens, 32, 64)};
}

std::vector<KernelChoice> ExpertCandidates(const Queue& queue, int share, bool are_common) {
  // Routes are uneven, so a pass has room for twice an expert's share. The last pass of an expert
  // is half empty on average, which costs the largest tile more than it saves.
  const int room = std::clamp(2 * share, kMostSmallBatchTokens, kMostBlockTokens / 2);
  std::vector<KernelChoice> list = {SmallestFused(queue, room, are_common)};
  if (queue.options.deterministic) return list;
  for (const int tokens : {room / 2, 2 * room}) {
    const KernelChoice other = SmallestFused(queue, tokens, are_common);
    if (std::ranges::count(list, other) == 0) list.push_back(other);
  }
  return list;
}

int64_t SplitKFloats(const Queue& queue, int64_t tokens) {
  // There are at most two slots for each multiprocessor, each of a tile with so many rows.
  return int64_t{kHopperRows} * 2 * queue.multiprocessors *
         TileFor(std::min<int64_t>(tokens, kMostBlockTokens), 64, kMostBlockTokens);
}

}  // namespace bitsift::gpu
