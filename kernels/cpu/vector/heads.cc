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

// Element 2i turns with 2i + 1. Queries and keys are reordered alike, which keeps their products.
void RotateInterleaved(const float* cosines, int half, float* head) {
  float apart[kMaxLatentRopeSize];
  for (int64_t i = 0; i < half; ++i) {
    apart[i] = head[2 * i];
    apart[half + i] = head[2 * i + 1];
  }
  std::memcpy(head, apart, sizeof(float) * 2 * half);
  Rotate(cosines, half, head);
}

void Smooth(const AttentionOp& op, float* queries, float* keys) {
  const int64_t size = op.shape.head_size;
  const int group = op.shape.heads / op.shape.kv_heads;
  for (int head = 0; head < op.shape.kv_heads; ++head) {
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t channel = head * size + i;
      const Floats scales = LoadUpTo(op.smoothing.scales + channel, size - i, 1);
      if (op.source != KvSource::kCache) {
        const Floats means = LoadUpTo(op.smoothing.means + channel, size - i);
        StoreUpTo((LoadUpTo(keys + channel, size - i) - means) / scales, keys + channel, size - i);
      }
      for (int query = head * group; query < (head + 1) * group; ++query) {
        float* part = queries + query * size + i;
        StoreUpTo(LoadUpTo(part, size - i) * scales, part, size - i);
      }
    }
  }
}

template <typename Element>
void WriteValue(const HeadCache<Element>& cache, int position, const float* value, int64_t size) {
  Element stored[kMostKeySize];
  const float scale = StoreHead(value, size, cache.padded_size, stored);
  if constexpr (kScaled<Element>) *cache.ValueScale(position) = scale;
  Element* strips = cache.Value(position);
  for (int64_t i = 0; i < cache.padded_size; i += kStrip)
    std::memcpy(strips + i * kPageTokens, stored + i, kStrip * sizeof(Element));
}

template <typename Element>
void WriteKey(const HeadCache<Element>& cache, int position, const float* key) {
  Element stored[kMaxHeadSize];
  const float scale = StoreHead(key, cache.key_size, cache.padded_size, stored);
  if constexpr (kScaled<Element>) *cache.KeyScale(position) = scale;
  Element* column = cache.Key(position);
  for (int64_t i = 0; i < cache.key_size; ++i) column[i * kPageTokens] = stored[i];
}

// Calls visit(cache, head) for each KV head that the token writes.
void ForEachWrittenHead(const AttentionOp& op, int token, const auto& visit) {
  if (op.source == KvSource::kCache) return;
  WithElement(op.shape.kv_type, [&]<typename Element>(Element) {
    for (int head = 0; head < op.shape.kv_heads; ++head)
      visit(HeadCache<Element>::OfHead(op, op.batch.token_sequences[token], head), head);
  });
}

int64_t PageBytes(KvType type, int64_t key_size, int64_t value_size) {
  int64_t bytes = 0;
  WithElement(type, [&]<typename Element>(Element) {
    bytes = HeadElements<Element>(key_size, value_size) * sizeof(Element);
  });
  return bytes;
}

}  // namespace

int64_t KvPageBytes(const AttentionShape& shape) {
  return shape.kv_heads * PageBytes(shape.kv_type, shape.head_size, shape.head_size);
}

int64_t LatentPageBytes(const LatentShape& shape) {
  return PageBytes(shape.kv_type, 0, shape.latent_size + shape.rope_size);
}

void PrepareHeads(const AttentionOp& op, int token) {
  const AttentionShape& shape = op.shape;
  const int64_t size = shape.head_size;
  const int position = op.batch.positions[token];
  float* queries = op.qkv + token * op.row_width();
  float* keys = queries + shape.heads * size;
  // The values go first, as they may be the keys.
  ForEachWrittenHead(op, token, [&](const auto& cache, int head) {
    const float* value =
        keys + (op.source == KvSource::kKeys ? head : shape.kv_heads + head) * size;
    float normed[kMaxHeadSize];
    if (op.value_norm.kind != NormKind::kNone) {
      Normalize(op.value_norm, value, size, normed);
      value = normed;
    }
    WriteValue(cache, position, value, size);
  });

  const auto prepare = [&](const Norm& norm, float* heads, int count) {
    const int64_t span = op.norms_span_heads ? count * size : size;
    for (int64_t i = 0; norm.kind != NormKind::kNone && i < count * size; i += span) {
      Normalize(norm, heads + i, span, heads + i);
    }
    for (int head = 0; op.rope != nullptr && head < count; ++head) {
      Rotate(op.RopeRow(token, position), op.rope_size() / 2, heads + head * size);
    }
  };
  prepare(op.query_norm, queries, shape.heads);
  if (op.source != KvSource::kCache) prepare(op.key_norm, keys, shape.kv_heads);
  if (op.smoothing.scales != nullptr) Smooth(op, queries, keys);
  ForEachWrittenHead(op, token, [&](const auto& cache, int head) {
    WriteKey(cache, position, keys + head * size);
  });
}

void PrepareLatent(const LatentAttentionOp& op, int token) {
  const LatentShape& shape = op.shape;
  const int position = op.batch.positions[token];
  const auto rotate = [&](float* part) {
    (op.interleaved ? RotateInterleaved : Rotate)(op.rope + int64_t{position} * shape.rope_size,
                                                  shape.rope_size / 2, part);
  };
  for (int64_t i = int64_t{token} * shape.heads; i < (token + int64_t{1}) * shape.heads; ++i)
    rotate(op.queries + i * (shape.key_size + shape.rope_size) + shape.key_size);

  const int64_t size = shape.latent_size + shape.rope_size;
  float* latent = op.latents + token * size;
  Normalize(op.latent_norm, latent, shape.latent_size, latent);
  rotate(latent + shape.latent_size);
  WithElement(shape.kv_type, [&]<typename Element>(Element) {
    WriteValue(HeadCache<Element>::OfLatents(op, size, op.batch.token_sequences[token]), position,
               latent, size);
  });
}

}  // namespace bitsift::cpu::BITSIFT_ISA
