// Paged, grouped-query attention. Each chunk of positions has a softmax of its own, and these are
// merged in order, so the result is the same whether one thread did the chunks or several.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/kv_cache.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// A softmax over some positions: `sums` and `total` are weighted by exp(score - best). Its first
// PartialFloats are what AttentionTile::partials holds.
struct Softmax {
  float best;
  float total;
  float sums[kMaxHeadSize];
};
static_assert(offsetof(Softmax, sums) == PartialFloats({}) * sizeof(float));

struct Query {
  bool Sees(int start, int end) const { return first < end && start < context; }

  alignas(Floats) float vector[kMaxHeadSize];      // times the scale
  alignas(Floats) float weights[kChunkPositions];  // scores, and then their exponentials
  Softmax chunk;
  Softmax merged;
  int first;  // it sees the positions [first, context)
  int context;
  float* output;
};

// Positions [start, end) of one chunk, from the start of a page. The cache goes on to `context`.
struct Chunk {
  int start;
  int end;
  int context;
};

// Scores the chunk and, up to a whole strip, whatever lies after it in its last page. Pages are
// scattered, so the hardware cannot guess what comes next: this fetches the next keys, and the
// values.
template <int Queries, typename Element>
void ScoreChunk(const HeadCache<Element>& cache, Chunk chunk, Query* queries) {
  constexpr int kRowsInLine = kCacheLine / (kPageTokens * sizeof(Element));
  constexpr int kPagesInStrip = std::max(1, kStrip / kPageTokens);
  for (int position = chunk.start; position < chunk.end; position += kStrip) {
    const auto after = [&](int step) {
      return position + step < chunk.end ? position + step : position;
    };
    const Element* keys[kStripVectors] = {cache.Key(position), cache.Key(after(kLanes))};
    const Element* next_keys[kStripVectors] = {cache.Key(after(kStrip)),
                                               cache.Key(after(kStrip + kLanes))};
    const Element* values[kStripVectors] = {cache.Value(position), cache.Value(after(kLanes))};
    Floats scores[Queries][kStripVectors] = {};
    for (int64_t line = 0; line < cache.head_size; line += kRowsInLine) {
#pragma GCC unroll 2
      for (int page = 0; page < kPagesInStrip; ++page) {
        FetchToL2(next_keys[page] + line * kPageTokens);
        FetchToL2(values[page] + line * kPageTokens);
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRowsInLine; ++row) {
        const int64_t i = line + row;
        const Strip key = {LoadCached(keys[0] + i * kPageTokens),
                           LoadCached(keys[1] + i * kPageTokens)};
#pragma GCC unroll 8
        for (int q = 0; q < Queries; ++q) {
          const Floats element = Splat(queries[q].vector[i]);
          scores[q][0] = MulAdd(key[0], element, scores[q][0]);
          scores[q][1] = MulAdd(key[1], element, scores[q][1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      if constexpr (kScaled<Element>) {
        scores[q][0] *= Load(cache.KeyScale(position));
        scores[q][1] *= Load(cache.KeyScale(after(kLanes)));
      }
      Store(scores[q][0], queries[q].weights + position - chunk.start);
      Store(scores[q][1], queries[q].weights + position - chunk.start + kLanes);
    }
  }
}

// Turns the chunk's scores into weights. A position that the query does not see weighs exactly 0,
// so it changes nothing.
[[gnu::flatten, gnu::noinline]] void SoftenChunk(Chunk chunk, float cap, Query& query) {
  const int positions = chunk.end - chunk.start;
  Floats bests = Splat(kMinusInfinity);
  for (int i = 0; i < positions; i += kLanes) {
    Floats scores = Load(query.weights + i);
    if (cap > 0) Store(scores = Capped(scores, cap), query.weights + i);
    if (const int first = chunk.start + i; first < query.first || first + kLanes > query.context) {
      const Ints lanes = LaneIndexes() + first;
      scores = (lanes >= query.first) & (lanes < query.context) ? scores : Splat(kMinusInfinity);
      Store(scores, query.weights + i);
    }
    bests = Max(bests, scores);
  }
  // A query that sees none of the chunk must not compute infinity minus infinity.
  const float best = query.Sees(chunk.start, chunk.end) ? MaxOfLanes(bests) : 0;
  Floats totals{};
  for (int i = 0; i < positions; i += kLanes) {
    const Floats weights = Exp(Load(query.weights + i) - best);
    Store(weights, query.weights + i);
    totals += weights;
  }
  query.chunk.best = best;
  query.chunk.total = SumOfLanes(totals);
}

// Sums the chunk's values by their weights, and fetches the next chunk's keys.
template <int Queries, typename Element>
void AddChunk(const HeadCache<Element>& cache, Chunk chunk, Query* queries) {
  for (int i = 0; kScaled<Element> && i < chunk.end - chunk.start; i += kLanes) {
    const Floats scales = Load(cache.ValueScale(chunk.start + i));
    for (int q = 0; q < Queries; ++q)
      Store(Load(queries[q].weights + i) * scales, queries[q].weights + i);
  }
  for (int i = 0; i < cache.padded_size; i += kStrip) {
    Floats sums[Queries][kStripVectors] = {};
    for (int page = chunk.start; page < chunk.end; page += kPageTokens) {
      const Element* values = cache.Value(page) + i;
      const Element* next_keys = page + kChunkPositions < chunk.context
                                     ? cache.Key(page + kChunkPositions) + i * kPageTokens
                                     : values;
      const int64_t page_end = std::min(chunk.end, page + kPageTokens) - chunk.start;
      for (int64_t slot = page - chunk.start; slot < page_end;
           ++slot, values += cache.padded_size, next_keys += kStrip) {
        FetchToL2(next_keys);
        const Strip value = {LoadCached(values), LoadCached(values + kLanes)};
#pragma GCC unroll 8
        for (int q = 0; q < Queries; ++q) {
          const Floats weight = Splat(queries[q].weights[slot]);
          sums[q][0] = MulAdd(value[0], weight, sums[q][0]);
          sums[q][1] = MulAdd(value[1], weight, sums[q][1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      Store(sums[q][0], queries[q].chunk.sums + i);
      Store(sums[q][1], queries[q].chunk.sums + i + kLanes);
    }
  }
}

// `part` is laid out as a Softmax.
void Merge(const float* part, int64_t size, Softmax& merged) {
  const float best = std::max(merged.best, part[0]);
  const Floats fades = Exp(Floats{merged.best - best, part[0] - best});
  merged.best = best;
  merged.total = merged.total * fades[0] + part[1] * fades[1];
  for (int i = 0; i < size; i += kLanes) {
    Store(
        MulAdd(LoadUpTo(part + 2 + i, size - i), Splat(fades[1]), Load(merged.sums + i) * fades[0]),
        merged.sums + i);
  }
}

void StartQueries(const AttentionOp& op, const AttentionTile& tile, Query* queries) {
  const int64_t size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  for (int q = 0; q < tile.queries; ++q) {
    const int64_t token = op.batch.run_starts[tile.sequence] + (tile.first_query + q) / group;
    const int head = tile.kv_head * group + (tile.first_query + q) % group;
    const float* vector = op.qkv + token * op.shape.qkv_width() + head * size;
    Query& query = queries[q];
    for (int i = 0; i < size; i += kLanes) {
      Store(LoadUpTo(vector + i, size - i) * op.scale, query.vector + i);
      Store(Floats{}, query.merged.sums + i);
    }
    query.merged.best = kMinusInfinity;
    query.merged.total = 0;
    query.context = op.batch.positions[token] + 1;
    query.first = op.FirstSeenFrom(query.context - 1);
    query.output = op.output + (token * op.shape.heads + head) * size;
  }
}

void WriteOutput(const Query& query, int64_t size) {
  for (int i = 0; i < size; i += kLanes)
    StoreUpTo(Load(query.merged.sums + i) / query.merged.total, query.output + i, size - i);
}

void ForEachChunk(const AttentionTile& tile, const auto& visit) {
  for (int start = tile.start, end; start < tile.end; start = end) {
    end = std::min(tile.end, (start / kChunkPositions + 1) * kChunkPositions);
    visit(start, end);
  }
}

}  // namespace

void Attend(const AttentionOp& op, const AttentionTile& tile) {
  const int64_t size = op.shape.head_size;
  Query queries[kQueriesPerTile];
  StartQueries(op, tile, queries);
  float* part = tile.partials;
  ForEachChunk(tile, [&](int start, int end) {
    const Chunk chunk{start, end, queries[tile.queries - 1].context};
    WithElement(op.shape.kv_type, [&]<typename Element>(Element) {
      const HeadCache<Element> cache(op, tile.sequence, tile.kv_head);
      WithConstant<kQueriesPerTile>(tile.queries, [&]<int Queries> {
        ScoreChunk<Queries>(cache, chunk, queries);
        for (int q = 0; q < Queries; ++q) SoftenChunk(chunk, op.score_cap, queries[q]);
        AddChunk<Queries>(cache, chunk, queries);
      });
    });
    for (int q = 0; q < tile.queries; ++q) {
      if (part != nullptr) {
        std::memcpy(part, &queries[q].chunk, PartialFloats(op.shape) * sizeof(float));
        part += PartialFloats(op.shape);
      } else if (queries[q].Sees(start, end)) {
        Merge(reinterpret_cast<const float*>(&queries[q].chunk), size, queries[q].merged);
      }
    }
  });
  for (int q = 0; part == nullptr && q < tile.queries; ++q) WriteOutput(queries[q], size);
}

void MergePartials(const AttentionOp& op, const AttentionTile& tile) {
  Query queries[kQueriesPerTile];
  StartQueries(op, tile, queries);
  const float* part = tile.partials;
  ForEachChunk(tile, [&](int start, int end) {
    for (int q = 0; q < tile.queries; ++q, part += PartialFloats(op.shape)) {
      if (queries[q].Sees(start, end)) Merge(part, op.shape.head_size, queries[q].merged);
    }
  });
  for (int q = 0; q < tile.queries; ++q) WriteOutput(queries[q], op.shape.head_size);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
