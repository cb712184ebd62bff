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
static_assert(offsetof(Softmax, sums) == PartialFloats(0) * sizeof(float));

struct Query {
  bool Sees(int start, int end) const { return first < end && start < context; }

  alignas(Floats) float vector[kMostKeySize];      // times the scale
  alignas(Floats) float weights[kChunkPositions];  // scores, and then their exponentials
  Softmax chunk;
  Softmax merged;
  int first;  // it sees the positions [first, context)
  int context;
  float* output;
};
static_assert(sizeof(Query) <= kQueryFloats * sizeof(float) && kMaxLatentSize <= kMaxHeadSize);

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
    for (int64_t line = 0; line < cache.key_size; line += kRowsInLine) {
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
void AddChunk(const HeadCache<Element>& cache, Chunk chunk, int64_t size, Query* queries) {
  for (int i = 0; kScaled<Element> && i < chunk.end - chunk.start; i += kLanes) {
    const Floats scales = Load(cache.ValueScale(chunk.start + i));
    for (int q = 0; q < Queries; ++q)
      Store(Load(queries[q].weights + i) * scales, queries[q].weights + i);
  }
  for (int64_t i = 0; i < size; i += kStrip) {
    Floats sums[Queries][kStripVectors] = {};
    for (int page = chunk.start; page < chunk.end; page += kPageTokens) {
      const Element* values = cache.Value(page) + i * kPageTokens;
      const Element* next_keys = page + kChunkPositions < chunk.context
                                     ? cache.Key(page + kChunkPositions) + i * kPageTokens
                                     : values;
      const int64_t page_end = std::min(chunk.end, page + kPageTokens) - chunk.start;
      for (int64_t slot = page - chunk.start; slot < page_end;
           ++slot, values += kStrip, next_keys += kStrip) {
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

// Turns eight rows of eight elements into columns.
template <typename Element>
[[gnu::always_inline]] inline void TransposeOctets(const Element* from, Element* to) {
  using Octet [[gnu::vector_size(8 * sizeof(Element))]] = Element;
  Octet rows[8];
#pragma GCC unroll 8
  for (int64_t i = 0; i < 8; ++i) std::memcpy(&rows[i], from + i * kStrip, sizeof(Octet));
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Octet mixed[8];
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < 8; ++i) std::memcpy(to + i * kPageTokens, &rows[i], sizeof(Octet));
}

// Latents are cached once, as values. This lays a chunk of them out as keys, for a whole tile.
template <typename Element>
[[gnu::noinline]] void TransposeLatents(const HeadCache<Element>& latents, Chunk chunk,
                                        const HeadCache<Element>& keys) {
  for (int position = chunk.start; position < chunk.end; position += kPageTokens) {
    const Element* from = latents.Value(position);
    const Element* next = latents.Value(std::min(position + kPageTokens, chunk.end - 1));
    Element* to = keys.Key(position - chunk.start);
    for (int64_t i = 0; i < keys.key_size; i += 8) {
      for (int64_t slot = 0; slot < kPageTokens; slot += 8) {
        for (size_t line = 0; line < 64; line += kCacheLine / sizeof(Element))
          FetchToL2(next + i * kPageTokens + 8 * slot + line);
        TransposeOctets(from + (i - i % kStrip) * kPageTokens + slot * kStrip + i % kStrip,
                        to + i * kPageTokens + slot);
      }
    }
  }
}

// Calls visit<Queries>(the part of the chunk that they see, the first of them) for each block of a
// tile. Blocks are even, as a small one has too few sums to keep the multipliers busy.
void ForEachBlock(Chunk chunk, Query* queries, int count, const auto& visit) {
  const int blocks = (count + kBlockQueries - 1) / kBlockQueries;
  for (int block = 0, first = 0, end; block < blocks; ++block, first = end) {
    end = count * (block + 1) / blocks;
    const Chunk seen{std::max(chunk.start, queries[first].first / kPageTokens * kPageTokens),
                     std::min(chunk.end, queries[end - 1].context), chunk.context};
    if (seen.start >= seen.end) continue;
    WithConstant<kBlockQueries>(end - first, [&]<int Queries> {
      visit.template operator()<Queries>(seen, queries + first);
    });
  }
}

// All the scores come before all the sums, so that the blocks find first the keys, and then the
// values, in the L2 cache.
template <typename Element>
void AttendToChunk(const AttentionWork& work, const AttentionTile& tile, Chunk chunk,
                   Query* queries) {
  using Cache = HeadCache<Element>;
  const AttentionOp& op = *work.op;
  const bool latent = work.latent_size > 0;
  const Cache cache = latent ? Cache::OfLatents(op, op.shape.head_size, tile.sequence)
                             : Cache::OfHead(op, tile.sequence, tile.kv_head);
  const Cache keys =
      latent ? Cache::OfKeys(op.shape.head_size, reinterpret_cast<Element*>(queries + tile.queries))
             : cache;
  if constexpr (!kScaled<Element>) {
    if (latent) TransposeLatents(cache, chunk, keys);
  }
  const int origin = latent ? chunk.start : 0;
  ForEachBlock(chunk, queries, tile.queries, [&]<int Queries>(Chunk seen, Query* block) {
    ScoreChunk<Queries>(keys, {seen.start - origin, seen.end - origin}, block);
    for (int q = 0; q < Queries; ++q) SoftenChunk(seen, op.score_cap, block[q]);
  });
  ForEachBlock(chunk, queries, tile.queries, [&]<int Queries>(Chunk seen, Query* block) {
    AddChunk<Queries>(cache, seen, work.value_size(), block);
  });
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

// A sink is a softmax over one position, with a value of zero, that each query starts from.
Query* StartQueries(const AttentionWork& work, const AttentionTile& tile, float* row) {
  const AttentionOp& op = *work.op;
  const int64_t size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  auto* queries = reinterpret_cast<Query*>(row);
  for (int q = 0; q < tile.queries; ++q) {
    const int64_t token = op.batch.run_starts[tile.sequence] + (tile.first_query + q) / group;
    const int head = tile.kv_head * group + (tile.first_query + q) % group;
    const int position = op.batch.positions[token];
    const float* vector = op.qkv + token * op.row_width() + head * size;
    const float scale =
        op.query_scaling.strength != 0 ? op.scale * op.query_scaling.At(position) : op.scale;
    Query& query = queries[q];
    for (int i = 0; i < size; i += kLanes)
      Store(LoadUpTo(vector + i, size - i) * scale, query.vector + i);
    for (int i = 0; i < work.value_size(); i += kLanes) Store(Floats{}, query.merged.sums + i);
    query.merged.best = op.sinks != nullptr ? op.sinks[head] : kMinusInfinity;
    query.merged.total = op.sinks != nullptr ? 1 : 0;
    query.context = position + 1;
    query.first = op.FirstSeenFrom(position);
    query.output = op.output + (token * op.shape.heads + head) * work.value_size();
  }
  return queries;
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

void Attend(const AttentionWork& work, const AttentionTile& tile, float* row) {
  const int64_t size = work.value_size();
  Query* queries = StartQueries(work, tile, row);
  float* part = tile.partials;
  ForEachChunk(tile, [&](int start, int end) {
    WithElement(work.op->shape.kv_type, [&]<typename Element>(Element) {
      AttendToChunk<Element>(work, tile, {start, end, queries[tile.queries - 1].context}, queries);
    });
    for (int q = 0; q < tile.queries; ++q) {
      if (part != nullptr) {
        std::memcpy(part, &queries[q].chunk, PartialFloats(size) * sizeof(float));
        part += PartialFloats(size);
      } else if (queries[q].Sees(start, end)) {
        Merge(reinterpret_cast<const float*>(&queries[q].chunk), size, queries[q].merged);
      }
    }
  });
  for (int q = 0; part == nullptr && q < tile.queries; ++q) WriteOutput(queries[q], size);
}

void MergePartials(const AttentionWork& work, const AttentionTile& tile, float* row) {
  const int64_t size = work.value_size();
  Query* queries = StartQueries(work, tile, row);
  const float* part = tile.partials;
  ForEachChunk(tile, [&](int start, int end) {
    for (int q = 0; q < tile.queries; ++q, part += PartialFloats(size)) {
      if (queries[q].Sees(start, end)) Merge(part, size, queries[q].merged);
    }
  });
  for (int q = 0; q < tile.queries; ++q) WriteOutput(queries[q], size);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
