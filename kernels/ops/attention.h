// Paged, grouped-query attention.
#pragma once

#include <array>
#include <cmath>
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
inline constexpr int kMaxHeadSize = 512;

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
// of a query by one amount, which the softmax ignores. With a score cap or sinks, the means must be
// zero.
struct KeySmoothing {
  const float* means = nullptr;   // [kv_heads][head_size]
  const float* scales = nullptr;  // [kv_heads][head_size]; both are null for no smoothing

  bool operator==(const KeySmoothing&) const = default;
};

// Sharpens attention far into a context, as Llama 4 and Mistral 3 do.
struct QueryScaling {
  float strength = 0;  // 0: off
  int period = 1;

  // What the queries at a position are multiplied by.
  [[gnu::always_inline]] constexpr float At(int position) const {
    const int periods = position / period;
    return periods == 0 ? 1 : 1 + strength * logf(static_cast<float>(1 + periods));
  }
  bool operator==(const QueryScaling&) const = default;
};

// Where the keys and values of an operation's own tokens come from.
enum class KvSource {
  kKeysAndValues,  // both follow the queries
  kKeys,           // the values are the keys, as they are before their norm and rotation
  kCache,          // an earlier operation has written them, and this one writes none
};

// Norms and rotates each head of the queries and keys, writes keys and values to the cache, and
// attends from each token to the positions of its sequence up to its own.
struct AttentionOp {
  Batch batch;
  AttentionShape shape;
  // [tokens][row_width()]: queries, then the keys and values that `source` calls for, which the
  // operation may all overwrite, and then `extra_width` floats that it leaves alone.
  float* qkv = nullptr;
  KvSource source = KvSource::kKeysAndValues;
  int extra_width = 0;
  Norm query_norm;  // kNone or kRms, with no bias
  Norm key_norm;
  bool norms_span_heads = false;  // all the queries as one vector, and all the keys; or each head
  Norm value_norm;                // of each head; kNone or kRms, with no bias
  // [positions][rope_size()], optional: rope_size() / 2 cosines, then as many sines. Element i of a
  // head turns with element i + rope_size() / 2.
  const float* rope = nullptr;
  // LongRoPE's second table, optional, for the tokens whose entry in `short_tokens` is not 0.
  const float* short_rope = nullptr;
  const int32_t* short_tokens = nullptr;  // [tokens]
  int unrotated = 0;    // the last elements of a head, which do not turn; an even number
  float scale = 1;      // of the dot products
  float score_cap = 0;  // if not 0, the scaled products are then capped as by SoftCapOp
  QueryScaling query_scaling;
  // [heads], optional: one more score in each softmax, with no value. It is neither scaled nor
  // capped.
  const float* sinks = nullptr;
  // If not 0, a token sees only this many positions, its own included. Pages that no token of a run
  // sees are not read, and nor are their entries in the page table.
  int window = 0;
  KeySmoothing smoothing;
  // [pages][Backend::KvPageBytes], one layer's. Slots that were never written may hold anything.
  std::byte* cache = nullptr;
  int64_t page_gap = 0;     // bytes between one page's end and the next's start; a multiple of 16
  float* output = nullptr;  // [tokens][heads * head_size]

  [[gnu::always_inline]] constexpr int64_t row_width() const {
    const int parts = source == KvSource::kKeysAndValues ? 2 : source == KvSource::kKeys ? 1 : 0;
    return int64_t{shape.heads + parts * shape.kv_heads} * shape.head_size + extra_width;
  }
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
