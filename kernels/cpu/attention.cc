#include "kernels/cpu/attention.h"

#include <algorithm>

namespace bitsift::cpu {
namespace {

// Tiles are split until each thread has about this many, so that all finish together.
constexpr int kPiecesForAThread = 4;

int64_t ChunksOf(const AttentionTile& tile) {
  return CeilDiv(tile.end, kChunkPositions) - tile.start / kChunkPositions;
}

}  // namespace

// There is room to split two tokens at the longest context. More tokens bring more tiles anyway.
absl::StatusOr<int64_t> TiledAttention::Reserve(const Limits& limits) {
  const AttentionShape& shape = limits.attention;
  part_capacity_ = int64_t{2} * shape.heads * CeilDiv(limits.context, kChunkPositions);
  tiles_.reserve(int64_t{limits.tokens} * shape.heads / kQueriesPerTile +
                 int64_t{limits.sequences} * shape.kv_heads);
  pieces_.reserve(tiles_.capacity() + part_capacity_);
  const int64_t bytes = part_capacity_ * PartFloats(shape) * sizeof(float);
  ASSIGN_OR_RETURN(parts_, AllocateHostPages(bytes));
  return bytes;
}

void TiledAttention::Run(const AttentionOp& op) {
  const Kernels& kernels = workers_.kernels;
  workers_.ForEach(op.batch.tokens, op.shape.qkv_width(),
                   [&](int64_t token, int /*thread*/) { kernels.prepare_heads(op, token); });
  ListTiles(op);
  SplitLongTiles(op.shape);
  workers_.ForEach(std::ssize(pieces_), kFloatsWorthAThread,
                   [&](int64_t i, int /*thread*/) { kernels.attend(op, pieces_[i]); });

  std::erase_if(tiles_, [](const AttentionTile& tile) { return tile.parts == nullptr; });
  if (tiles_.empty()) return;
  workers_.ForEach(std::ssize(tiles_),
                   ChunksOf(tiles_[0]) * tiles_[0].queries * PartFloats(op.shape),
                   [&](int64_t i, int /*thread*/) { kernels.merge_parts(op, tiles_[i]); });
}

void TiledAttention::ListTiles(const AttentionOp& op) {
  const int group = op.shape.heads / op.shape.kv_heads;
  tiles_.clear();
  for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
    const int32_t* positions = op.batch.positions + op.batch.run_starts[sequence];
    const int queries = (op.batch.run_starts[sequence + 1] - op.batch.run_starts[sequence]) * group;
    for (int kv_head = 0; kv_head < op.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kQueriesPerTile) {
        const int count = std::min(kQueriesPerTile, queries - first);
        tiles_.push_back(
            {.sequence = sequence,
             .kv_head = kv_head,
             .first_query = first,
             .queries = count,
             .start = op.FirstSeenFrom(positions[first / group]) / kPageTokens * kPageTokens,
             .end = positions[(first + count - 1) / group] + 1});
      }
    }
  }
}

void TiledAttention::SplitLongTiles(const AttentionShape& shape) {
  const int threads = workers_.pool.threads();
  int64_t all_chunks = 0;
  for (const AttentionTile& tile : tiles_) all_chunks += ChunksOf(tile);
  const int64_t most_chunks =
      std::max<int64_t>(1, all_chunks / (int64_t{kPiecesForAThread} * threads));

  pieces_.clear();
  int64_t parts = 0;
  for (AttentionTile& tile : tiles_) {
    if (threads == 1 || ChunksOf(tile) <= most_chunks ||
        parts + ChunksOf(tile) * tile.queries > part_capacity_) {
      pieces_.push_back(tile);
      continue;
    }
    tile.parts = As<float>(parts_) + parts * PartFloats(shape);
    for (AttentionTile piece = tile; piece.start < tile.end; piece.start = piece.end) {
      piece.end = std::min<int>(tile.end, RoundUp(piece.start + 1, kChunkPositions));
      piece.parts = As<float>(parts_) + parts * PartFloats(shape);
      pieces_.push_back(piece);
      parts += tile.queries;
    }
  }
}

}  // namespace bitsift::cpu
