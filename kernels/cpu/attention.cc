// Cuts attention into tiles for the threads. With too few tiles, long ones are split along the
// context (split-KV), and their partial results are merged.

#include <algorithm>

#include "kernels/cpu/device.h"

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<AttentionTile> kTiles{{"attention's tiles"}};
// The tiles that are not split, and a piece for each chunk of those that are.
constexpr ScratchArray<AttentionTile> kPieces{{"attention's pieces of work"}};
constexpr ScratchArray<float> kPartials{{"attention's partial results"}};

// Tiles are split until each thread has about this many, so that all finish together.
constexpr int kPiecesForAThread = 4;

int64_t ChunksOf(const AttentionTile& tile) {
  return CeilDiv(tile.end, kChunkPositions) - tile.start / kChunkPositions;
}

std::span<AttentionTile> ListTiles(const Scratch& scratch, const AttentionOp& op) {
  const int group = op.shape.heads / op.shape.kv_heads;
  const std::span<AttentionTile> tiles = scratch[kTiles];
  size_t listed = 0;
  for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
    const int32_t* positions = op.batch.positions + op.batch.run_starts[sequence];
    const int queries = (op.batch.run_starts[sequence + 1] - op.batch.run_starts[sequence]) * group;
    for (int kv_head = 0; kv_head < op.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kQueriesPerTile) {
        const int count = std::min(kQueriesPerTile, queries - first);
        tiles[listed++] = {
            .sequence = sequence,
            .kv_head = kv_head,
            .first_query = first,
            .queries = count,
            .start = op.FirstSeenFrom(positions[first / group]) / kPageTokens * kPageTokens,
            .end = positions[(first + count - 1) / group] + 1};
      }
    }
  }
  return tiles.first(listed);
}

// Returns the pieces of work, and gives each tile that it splits a place for its partial results.
std::span<AttentionTile> SplitLongTiles(const Device& device, const AttentionShape& shape,
                                        std::span<AttentionTile> tiles) {
  const int threads = device.pool.threads();
  int64_t all_chunks = 0;
  for (const AttentionTile& tile : tiles) all_chunks += ChunksOf(tile);
  const int64_t most_chunks =
      std::max<int64_t>(1, all_chunks / (int64_t{kPiecesForAThread} * threads));

  const std::span<AttentionTile> pieces = device.scratch[kPieces];
  const std::span<float> partials = device.scratch[kPartials];
  // The two arrays may have been sized for different heads, so either can be the limit.
  const int64_t capacity =
      std::min(std::ssize(partials) / PartialFloats(shape), std::ssize(pieces) - std::ssize(tiles));
  size_t listed = 0;
  int64_t parts = 0;
  for (AttentionTile& tile : tiles) {
    if (threads == 1 || ChunksOf(tile) <= most_chunks ||
        parts + ChunksOf(tile) * tile.queries > capacity) {
      pieces[listed++] = tile;
      continue;
    }
    tile.partials = &partials[parts * PartialFloats(shape)];
    for (AttentionTile piece = tile; piece.start < tile.end; piece.start = piece.end) {
      piece.end = std::min<int>(tile.end, RoundUp(piece.start + 1, kChunkPositions));
      piece.partials = &partials[parts * PartialFloats(shape)];
      pieces[listed++] = piece;
      parts += tile.queries;
    }
  }
  return pieces.first(listed);
}

}  // namespace

// There is room to split two tokens at the longest context. More tokens bring more tiles anyway.
template <>
void Plan(const Device& /*device*/, const AttentionOp& op, ScratchSizes& sizes) {
  const AttentionShape& shape = op.shape;
  const int64_t parts =
      int64_t{2} * shape.heads * CeilDiv(op.batch.longest_context, kChunkPositions);
  const int64_t tiles = int64_t{op.batch.tokens} * shape.heads / kQueriesPerTile +
                        int64_t{op.batch.sequences} * shape.kv_heads;
  sizes.Need(kTiles, tiles);
  sizes.Need(kPieces, tiles + parts);
  sizes.Need(kPartials, parts * PartialFloats(shape));
}

template <>
void Run(Device& device, const AttentionOp& op) {
  const Kernels& kernels = device.kernels;
  device.ForEach(op.batch.tokens, op.shape.qkv_width(),
                 [&](int64_t token, int /*thread*/) { kernels.prepare_heads(op, token); });
  const std::span<AttentionTile> tiles = ListTiles(device.scratch, op);
  const std::span<AttentionTile> pieces = SplitLongTiles(device, op.shape, tiles);
  device.ForEach(std::ssize(pieces), kFloatsWorthAThread,
                 [&](int64_t i, int /*thread*/) { kernels.attend(op, pieces[i]); });

  const auto is_whole = [](const AttentionTile& tile) { return tile.partials == nullptr; };
  const int64_t split = std::ssize(tiles) - std::ssize(std::ranges::remove_if(tiles, is_whole));
  if (split == 0) return;
  device.ForEach(split, ChunksOf(tiles[0]) * tiles[0].queries * PartialFloats(op.shape),
                 [&](int64_t i, int /*thread*/) { kernels.merge_partials(op, tiles[i]); });
}

}  // namespace bitsift::cpu
