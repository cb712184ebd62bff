// Cuts attention into tiles for the threads. With too few tiles, long ones are split along the
// context (split-KV), and their partial results are merged.

#include "kernels/cpu/attention.h"

#include <algorithm>

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<AttentionTile> kTiles{{"attention's tiles"}};
// The tiles that are not split, and a piece for each chunk of those that are.
constexpr ScratchArray<AttentionTile> kPieces{{"attention's pieces of work"}};
constexpr ScratchArray<float> kPartials{{"attention's partial results"}};

// Tiles are split until each thread has about this many, so that all finish together.
constexpr int kPiecesForAThread = 4;
// There is room to split this many tokens at the longest context. More bring more tiles anyway.
constexpr int64_t kSplitTokens = 2;

// A tile of latents pays for laying them out as keys, so it takes more queries. The largest holds
// all 128 heads of DeepSeek V3.
int LeastTileQueries(const AttentionWork& work) {
  return (work.latent_size > 0 ? 6 : 1) * kBlockQueries;
}
int MostTileQueries(const AttentionWork& work) {
  return (work.latent_size > 0 ? 22 : 4) * kBlockQueries;
}

// As many as leave each thread its pieces.
int TileQueries(const AttentionWork& work, int threads) {
  const AttentionOp& op = *work.op;
  const int context = op.batch.longest_context;
  const int64_t splits = op.batch.tokens <= kSplitTokens
                             ? CeilDiv(context - op.FirstSeenFrom(context - 1), kChunkPositions)
                             : 1;
  const int64_t share = splits * op.batch.tokens * op.shape.heads / kPiecesForAThread / threads;
  return std::clamp<int64_t>(share / kBlockQueries * kBlockQueries, LeastTileQueries(work),
                             MostTileQueries(work));
}

int64_t ChunksOf(const AttentionTile& tile) {
  return CeilDiv(tile.end, kChunkPositions) - tile.start / kChunkPositions;
}

std::span<AttentionTile> ListTiles(const Scratch& scratch, const AttentionOp& op,
                                   int most_queries) {
  const int group = op.shape.heads / op.shape.kv_heads;
  const std::span<AttentionTile> tiles = scratch[kTiles];
  size_t listed = 0;
  for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
    const int32_t* positions = op.batch.positions + op.batch.run_starts[sequence];
    const int queries = (op.batch.run_starts[sequence + 1] - op.batch.run_starts[sequence]) * group;
    for (int kv_head = 0; kv_head < op.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += most_queries) {
        const int count = std::min(most_queries, queries - first);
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
std::span<AttentionTile> SplitLongTiles(const Device& device, int64_t partial_floats,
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
      std::min(std::ssize(partials) / partial_floats, std::ssize(pieces) - std::ssize(tiles));
  size_t listed = 0;
  int64_t parts = 0;
  for (AttentionTile& tile : tiles) {
    if (threads == 1 || ChunksOf(tile) <= most_chunks ||
        parts + ChunksOf(tile) * tile.queries > capacity) {
      pieces[listed++] = tile;
      continue;
    }
    tile.partials = &partials[parts * partial_floats];
    for (AttentionTile piece = tile; piece.start < tile.end; piece.start = piece.end) {
      piece.end = std::min<int>(tile.end, RoundUp(piece.start + 1, kChunkPositions));
      piece.partials = &partials[parts * partial_floats];
      pieces[listed++] = piece;
      parts += tile.queries;
    }
  }
  return pieces.first(listed);
}

}  // namespace

void PlanAttention(const Device& device, const AttentionWork& work, ScratchSizes& sizes) {
  const Batch& batch = work.op->batch;
  const AttentionShape& shape = work.op->shape;
  const int64_t parts =
      kSplitTokens * shape.heads * CeilDiv(batch.longest_context, kChunkPositions);
  const int64_t tiles = int64_t{batch.tokens} * shape.heads / LeastTileQueries(work) +
                        int64_t{batch.sequences} * shape.kv_heads;
  sizes.Need(kTiles, tiles);
  sizes.Need(kPieces, tiles + parts);
  sizes.Need(kPartials, parts * PartialFloats(work.value_size()));
  const int64_t key_floats = work.latent_size > 0 ? int64_t{kChunkPositions} * shape.head_size : 0;
  device.NeedRows(MostTileQueries(work) * kQueryFloats + key_floats, sizes);
}

void AttendToCache(Device& device, const AttentionWork& work) {
  const Kernels& kernels = device.kernels;
  const int64_t partial_floats = PartialFloats(work.value_size());
  const std::span<AttentionTile> tiles =
      ListTiles(device.scratch, *work.op, TileQueries(work, device.pool.threads()));
  const std::span<AttentionTile> pieces = SplitLongTiles(device, partial_floats, tiles);
  device.ForEach(std::ssize(pieces), kFloatsWorthAThread, [&](int64_t i, int thread) {
    kernels.attend(work, pieces[i], device.Row(thread));
  });

  const auto is_whole = [](const AttentionTile& tile) { return tile.partials == nullptr; };
  const int64_t split = std::ssize(tiles) - std::ssize(std::ranges::remove_if(tiles, is_whole));
  if (split == 0) return;
  device.ForEach(
      split, ChunksOf(tiles[0]) * tiles[0].queries * partial_floats,
      [&](int64_t i, int thread) { kernels.merge_partials(work, tiles[i], device.Row(thread)); });
}

template <>
void Plan(const Device& device, const AttentionOp& op, ScratchSizes& sizes) {
  PlanAttention(device, {&op}, sizes);
}

template <>
void Run(Device& device, const AttentionOp& op) {
  device.ForEach(op.batch.tokens, op.row_width(),
                 [&](int64_t token, int /*thread*/) { device.kernels.prepare_heads(op, token); });
  AttendToCache(device, {&op});
}

}  // namespace bitsift::cpu
