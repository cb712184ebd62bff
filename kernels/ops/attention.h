// Paged, grouped-query attention.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/ops/common.h"

namespace bitsift {

// With kInt8 and kFp8 (E4M3), each head's key, and its value, is divided by a scale of its own that
// brings its largest magnitude to 127 or 448, and is then rounded to nearest.
enum class KvType { kF16, kF32, kInt8, kFp8 };

constexpr const char* KvTypeName(KvType type) {
  return std::array{"f16", "f32", "int8", "fp8"}[static_cast<size_t>(type)];
}

inline constexpr int kHeadSizeQuantum = 8;
inline constexpr int kMaxHeadSize = 256;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;   // divides `heads`; neighbouring query heads share one
  int head_size = 0;  // a multiple of kHeadSizeQuantum, up to kMaxHeadSize
  KvType kv_type = KvType::kF16;

  int64_t qkv_width() const { return int64_t{heads + 2 * kv_heads} * head_size; }
  bool operator==(const AttentionShape&) const = default;
};

// Evens out the channels of keys before they are rounded for the cache. A rotated key becomes
// (key - mean) / scale, and a rotated query becomes query * scale. Smoothing moves all the scores
// of a query by one amount, which the softmax ignores; under a score cap, the means must be zero.
struct KeySmoothing {
  const float* means = nullptr;   // [kv_heads][head_size]
  const float* scales = nullptr;  // [kv_heads][head_size]; both are null for no smoothing

  bool operator==(const KeySmoothing&) const = default;
};

// Norms and rotates each head of the queries and keys, writes keys and values to the cache, and
// attends from each token to the positions of its sequence up to its own.
struct AttentionOp {
  Batch batch;
  AttentionShape shape;
  // [tokens][shape.qkv_width()]: queries, keys, values. The operation may overwrite it.
  float* qkv = nullptr;
  Norm query_norm;  // kNone or kRms, with no bias
  Norm key_norm;
  bool norms_span_heads = false;  // all the queries as one vector, and all the keys; or each head
  // [positions][rope_size()], optional: rope_size() / 2 cosines, then as many sines. Element i of a
  // head turns with element i + rope_size() / 2.
  const float* rope = nullptr;
  // LongRoPE's second table, optional, for the tokens whose entry in `short_tokens` is not 0.
  const float* short_rope = nullptr;
  const int32_t* short_tokens = nullptr;  // [tokens]
  int unrotated = 0;    // the last elements of a head, which do not turn; an even number
  float scale = 1;      // of the dot products
  float score_cap = 0;  // if not 0, the scaled products are then capped as by SoftCapOp
  // If not 0, a token sees only this many positions, its own included. Pages that no token of a run
  // sees are not read, and nor are their entries in the page table.
  int window = 0;
  KeySmoothing smoothing;
  // [pages][Backend::KvPageBytes], one layer's. Slots that were never written may hold anything.
  std::byte* cache = nullptr;
  float* output = nullptr;  // [tokens][heads * head_size]

  constexpr int rope_size() const { return shape.head_size - unrotated; }
  // The cosines and sines of a token, which is at this position.
  [[gnu::always_inline]] constexpr const float* RopeRow(int token, int position) const {
    const bool is_short = short_rope != nullptr && short_tokens[token] != 0;
    return (is_short ? short_rope : rope) + int64_t{position} * rope_size();
  }
  // The first position that a token at this position attends to.
  constexpr int FirstSeenFrom(int position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }
  bool operator==(const AttentionOp&) const = default;
};

}  // namespace bitsift
