// Multi-head latent attention (MLA), whose cache holds one latent and one rotary key for each
// token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/ops/attention.h"
#include "kernels/weights.h"

namespace bitsift {

inline constexpr int kMaxLatentSize = 512;
inline constexpr int kMaxLatentRopeSize = 64;

// All sizes are multiples of kHeadSizeQuantum.
struct LatentShape {
  int heads = 0;
  int latent_size = 0;  // up to kMaxLatentSize
  int rope_size = 0;    // of the rotary key, which all heads share; up to kMaxLatentRopeSize
  int key_size = 0;     // of the part of a head's key that the latent expands to
  int value_size = 0;   // of a head
  KvType kv_type = KvType::kF16;  // kF16 or kF32

  bool operator==(const LatentShape&) const = default;
};

// Norms each token's latent, rotates its rotary key, and writes both to the cache. Keys and values
// are never expanded. A head's query goes into the latent's space instead, through `key_expansion`,
// and the weighted sum of the latents comes out through `value_expansion`:
//
//   score  = scale * ((key_expansion[head] * query) . latent + rotary query . rotary key)
//   output = value_expansion[head] * sum over positions of softmax(score) * latent
struct LatentAttentionOp {
  Batch batch;
  LatentShape shape;
  // [tokens][heads][key_size + rope_size], the rotary part last. The operation may overwrite it.
  float* queries = nullptr;
  // [tokens][latent_size + rope_size], the rotary key last. The operation may overwrite it.
  float* latents = nullptr;
  Norm latent_norm;  // kRms, with no bias
  // Each has a slice for each head, and no input map.
  const Weights* key_expansion = nullptr;    // [latent_size][key_size]
  const Weights* value_expansion = nullptr;  // [value_size][latent_size]
  const float* rope = nullptr;               // [positions][rope_size], as in AttentionOp
  bool interleaved = false;  // element 2i turns with 2i + 1, and not i with i + rope_size / 2
  float scale = 1;
  QueryScaling query_scaling;
  // [pages][Backend::LatentPageBytes]. Slots that were never written may hold anything.
  std::byte* cache = nullptr;
  int64_t page_gap = 0;     // as in AttentionOp
  float* output = nullptr;  // [tokens][heads * value_size]
  int coarse_tokens = 0;    // as in LinearOp
  int input_bits = 8;       // as in LinearOp

  bool operator==(const LatentAttentionOp&) const = default;
};

}  // namespace bitsift
