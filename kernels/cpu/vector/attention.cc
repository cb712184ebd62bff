// Paged, grouped-query attention, with an online softmax.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/kv_cache.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// Positions whose scores are held at once. Chunks end at multiples of this for every query, so a
// query's sums do not depend on the others in its tile.
constexpr int kChunk = 256;

void Rotate(const float* cosines, int half, float* head) {
  for (int i = 0; i < half; i += kLanes) {
    const Floats cosine = LoadUpTo(cosines + i, half - i);
    const Floats sine = LoadUpTo(cosines + half + i, half - i);
    const Floats first = LoadUpTo(head + i, half - i);
    const Floats second = LoadUpTo(head + half + i, half - i);
    StoreUpTo(first * cosine - second * sine, head + i, half - i);
    StoreUpTo(second * cosine + first * sine, head + half + i, half - i);
  }
}

template <typename Element>
void WriteCache(const AttentionOp& op, int token, const float* keys) {
  const int64_t size = op.shape.head_size;
  const int position = op.batch.positions[token];
  const float* values = keys + op.shape.kv_heads * size;
  for (int head = 0; head < op.shape.kv_heads; ++head, keys += size, values += size) {
    const HeadCache<Element> cache(op, op.batch.token_sequences[token], head);
    Element key[kMaxHeadSize];
    const float key_scale = StoreHead(keys, size, cache.padded_size, key);
    const float value_scale = StoreHead(values, size, cache.padded_size, cache.Value(position));
    if constexpr (kScaled<Element>) {
      *cache.KeyScale(position) = key_scale;
      *cache.ValueScale(position) = value_scale;
    }
    Element* column = cache.Key(position);
    for (int64_t i = 0; i < size; ++i) column[i * kPageTokens] = key[i];
  }
}

// One query's softmax so far: `sums` and `total` are weighted by exp(score - best).
struct Query {
  alignas(Floats) float vector[kMaxHeadSize];  // times the scale
  alignas(Floats) float sums[kMaxHeadSize];
  alignas(Floats) float weights[kChunk];  // the chunk's scores, and then their exponentials
  float best;
  float total;
  int first;  // it sees the positions [first, context)
  int context;
  float* output;
};

// Scores positions [start, end) and, up to a whole strip, whatever lies after them in their page.
template <int Queries, typename Element>
void ScoreChunk(const HeadCache<Element>& cache, int start, int end, Query* queries) {
  for (int position = start; position < end; position += kStrip) {
    const int second = position + kLanes < end ? position + kLanes : position;
    const Element* keys[kStripVectors] = {cache.Key(position), cache.Key(second)};
    // Pages are scattered, so the hardware cannot guess what comes next.
    const Element* next_keys = cache.Key(position + kStrip < end ? position + kStrip : position);
    const Element* values = cache.Value(position);
    Floats scores[Queries][kStripVectors] = {};
    for (int64_t i = 0; i < cache.head_size; ++i) {
      __builtin_prefetch(next_keys + i * kPageTokens);
      __builtin_prefetch(values + i * kPageTokens, 0, 2);
      const Strip key = {LoadCached(keys[0] + i * kPageTokens),
                         LoadCached(keys[1] + i * kPageTokens)};
#pragma GCC unroll 8
      for (int q = 0; q < Queries; ++q) {
        const Floats element = Splat(queries[q].vector[i]);
        for (int v = 0; v < kStripVectors; ++v)
          scores[q][v] = MulAdd(key[v], element, scores[q][v]);
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      if constexpr (kScaled<Element>) {
        scores[q][0] *= Load(cache.KeyScale(position));
        scores[q][1] *= Load(cache.KeyScale(second));
      }
      Store(scores[q][0], queries[q].weights + position - start);
      Store(scores[q][1], queries[q].weights + position - start + kLanes);
    }
  }
}

void CapChunk(int positions, float cap, Query& query) {
  for (int i = 0; i < positions; i += kLanes)
    Store(Capped(Load(query.weights + i), cap), query.weights + i);
}

// Turns the chunk's scores into weights, and returns the factor for the sums of earlier chunks. A
// position that the query does not see weighs exactly 0, so it changes nothing.
float SoftenChunk(int start, int end, Query& query) {
  Floats bests = Splat(query.best);
  for (int i = 0; i < end - start; i += kLanes) {
    const Ints positions = LaneIndexes() + (start + i);
    const Ints seen = (positions >= query.first) & (positions < query.context);
    const Floats scores = seen ? Load(query.weights + i) : Splat(kMinusInfinity);
    Store(scores, query.weights + i);
    bests = Max(bests, scores);
  }
  const float best = MaxOfLanes(bests);
  // A query whose window starts in a later chunk must not compute infinity minus infinity.
  const float origin = query.first < end ? best : 0;
  Floats totals{};
  for (int i = 0; i < end - start; i += kLanes) {
    const Floats weights = Exp(Load(query.weights + i) - origin);
    Store(weights, query.weights + i);
    totals += weights;
  }
  const float fade = Exp(Splat(query.best - origin))[0];
  query.total = query.total * fade + SumOfLanes(totals);
  query.best = best;
  return fade;
}

template <int Queries, typename Element>
void AddChunk(const HeadCache<Element>& cache, int start, int end, Query* queries) {
  float fades[Queries];
  for (int q = 0; q < Queries; ++q) fades[q] = SoftenChunk(start, end, queries[q]);
  for (int i = 0; kScaled<Element> && i < end - start; i += kLanes) {
    const Floats scales = Load(cache.ValueScale(start + i));
    for (int q = 0; q < Queries; ++q)
      Store(Load(queries[q].weights + i) * scales, queries[q].weights + i);
  }
  for (int i = 0; i < cache.padded_size; i += kStrip) {
    Floats sums[Queries][kStripVectors];
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      sums[q][0] = Load(queries[q].sums + i) * fades[q];
      sums[q][1] = Load(queries[q].sums + i + kLanes) * fades[q];
    }
    for (int page = start; page < end; page += kPageTokens) {
      const Element* values = cache.Value(page) + i;
      const int64_t page_end = std::min(end, page + kPageTokens) - start;
      for (int64_t slot = page - start; slot < page_end; ++slot, values += cache.padded_size) {
        const Strip value = {LoadCached(values), LoadCached(values + kLanes)};
#pragma GCC unroll 8
        for (int q = 0; q < Queries; ++q) {
          const Floats weight = Splat(queries[q].weights[slot]);
          for (int v = 0; v < kStripVectors; ++v) sums[q][v] = MulAdd(value[v], weight, sums[q][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      Store(sums[q][0], queries[q].sums + i);
      Store(sums[q][1], queries[q].sums + i + kLanes);
    }
  }
}

template <typename Element>
void AttendAs(const AttentionOp& op, const AttentionTile& tile, int kv_head) {
  const HeadCache<Element> cache(op, tile.sequence, kv_head);
  const int64_t size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  const int first_token = op.batch.run_starts[tile.sequence] + tile.first_query / group;
  Query queries[kQueriesPerTile];
  int context = 0;
  for (int q = 0; q < tile.queries; ++q) {
    const int64_t token = op.batch.run_starts[tile.sequence] + (tile.first_query + q) / group;
    const int head = kv_head * group + (tile.first_query + q) % group;
    const float* vector = op.qkv + token * op.shape.qkv_width() + head * size;
    Query& query = queries[q];
    for (int i = 0; i < cache.padded_size; i += kLanes) {
      Store(LoadUpTo(vector + i, size - i) * op.scale, query.vector + i);
      Store(Floats{}, query.sums + i);
    }
    query.best = kMinusInfinity;
    query.total = 0;
    query.context = context = op.batch.positions[token] + 1;
    query.first = op.FirstSeenFrom(context - 1);
    query.output = op.output + (token * op.shape.heads + head) * size;
  }

  const int first_page = op.FirstSeenFrom(op.batch.positions[first_token]) / kPageTokens;
  for (int start = first_page * kPageTokens, end; start < context; start = end) {
    end = std::min(context, (start / kChunk + 1) * kChunk);
    WithConstant<kQueriesPerTile>(tile.queries, [&]<int Queries> {
      ScoreChunk<Queries>(cache, start, end, queries);
      for (int q = 0; op.score_cap > 0 && q < Queries; ++q)
        CapChunk(end - start, op.score_cap, queries[q]);
      AddChunk<Queries>(cache, start, end, queries);
    });
  }

  for (int q = 0; q < tile.queries; ++q) {
    for (int i = 0; i < size; i += kLanes) {
      StoreUpTo(Load(queries[q].sums + i) / queries[q].total, queries[q].output + i, size - i);
    }
  }
}

}  // namespace

int64_t KvPageBytes(const AttentionShape& shape) {
  int64_t head_bytes = 0;
  WithElement(shape.kv_type, [&]<typename Element>(Element) {
    head_bytes = HeadElements<Element>(shape) * sizeof(Element);
  });
  return shape.kv_heads * head_bytes;
}

void PrepareHeads(const AttentionOp& op, int token) {
  const AttentionShape& shape = op.shape;
  const int64_t size = shape.head_size;
  const int64_t rope_size = op.rope_size();
  float* queries = op.qkv + token * shape.qkv_width();
  float* keys = queries + shape.heads * size;
  const auto prepare = [&](const Norm& norm, float* heads, int count) {
    const int64_t span = op.norms_span_heads ? count * size : size;
    for (int64_t i = 0; norm.kind != NormKind::kNone && i < count * size; i += span) {
      Normalize(norm, heads + i, span, heads + i);
    }
    for (int head = 0; op.rope != nullptr && head < count; ++head) {
      Rotate(op.rope + op.batch.positions[token] * rope_size, rope_size / 2, heads + head * size);
    }
  };
  prepare(op.query_norm, queries, shape.heads);
  prepare(op.key_norm, keys, shape.kv_heads);
  WithElement(shape.kv_type,
              [&]<typename Element>(Element) { WriteCache<Element>(op, token, keys); });
}

void Attend(const AttentionOp& op, const AttentionTile& tile, int kv_head) {
  WithElement(op.shape.kv_type,
              [&]<typename Element>(Element) { AttendAs<Element>(op, tile, kv_head); });
}

}  // namespace bitsift::cpu::BITSIFT_ISA
