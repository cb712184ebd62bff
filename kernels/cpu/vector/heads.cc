// What comes before attention: the norm, rotation and smoothing of heads, and the write to the
// cache.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/kv_cache.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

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

void Smooth(const AttentionOp& op, float* queries, float* keys) {
  const int64_t size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  for (int head = 0; head < op.shape.kv_heads; ++head) {
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t channel = head * size + i;
      const Floats scales = LoadUpTo(op.smoothing.scales + channel, size - i, 1);
      const Floats means = LoadUpTo(op.smoothing.means + channel, size - i);
      StoreUpTo((LoadUpTo(keys + channel, size - i) - means) / scales, keys + channel, size - i);
      for (int query = head * group; query < (head + 1) * group; ++query) {
        float* part = queries + query * size + i;
        StoreUpTo(LoadUpTo(part, size - i) * scales, part, size - i);
      }
    }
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
  float* queries = op.qkv + token * shape.qkv_width();
  float* keys = queries + shape.heads * size;
  const auto prepare = [&](const Norm& norm, float* heads, int count) {
    const int64_t span = op.norms_span_heads ? count * size : size;
    for (int64_t i = 0; norm.kind != NormKind::kNone && i < count * size; i += span) {
      Normalize(norm, heads + i, span, heads + i);
    }
    for (int head = 0; op.rope != nullptr && head < count; ++head) {
      Rotate(op.RopeRow(token, op.batch.positions[token]), op.rope_size() / 2, heads + head * size);
    }
  };
  prepare(op.query_norm, queries, shape.heads);
  prepare(op.key_norm, keys, shape.kv_heads);
  if (op.smoothing.scales != nullptr) Smooth(op, queries, keys);
  WithElement(shape.kv_type,
              [&]<typename Element>(Element) { WriteCache<Element>(op, token, keys); });
}

}  // namespace bitsift::cpu::BITSIFT_ISA
