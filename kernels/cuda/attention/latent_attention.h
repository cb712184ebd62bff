// Latent attention, and the kernels that it is made of. It is attention to one KV head, between two
// grouped GEMMs that have a slice for each head. A pair is one head of one token.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// The size of a latent in the cache. In f16 it is padded with zeros to a size that has a kernel.
constexpr int CachedLatentSize(const LatentShape& shape) {
  if (shape.kv_type == KvType::kF32) return shape.latent_size;
  return shape.latent_size > kMaxLatentSize / 2 ? kMaxLatentSize : kMaxLatentSize / 2;
}

// The same with the rotary key, which follows it.
constexpr int CachedLatentWidth(const LatentShape& shape) {
  return CachedLatentSize(shape) +
         (shape.kv_type == KvType::kF32 ? shape.rope_size : kMaxLatentRopeSize);
}

// In f32 a page is [slot][element]. In f16 it is [unit][slot][element of the unit].
constexpr int F16LatentIndex(int slot, int element) {
  return (element / kHeadUnit * kPageTokens + slot) * kHeadUnit + element % kHeadUnit;
}

constexpr int64_t CachedPageBytes(const LatentShape& shape) {
  return int64_t{kPageTokens} * CachedLatentWidth(shape) * (shape.kv_type == KvType::kF32 ? 4 : 2);
}

// Some neighbouring heads of an operation, which the functions here count from `first_head`.
struct LatentHeads {
  LatentAttentionOp op;
  int first_head = 0;
  int heads = 0;
  // [pairs][key_size] of queries, and later [pairs][value_size] of outputs.
  float* expanded = nullptr;
  // [pairs][latent_size]: the absorbed queries, each of which then becomes its sum of latents.
  float* absorbed = nullptr;

  constexpr int64_t pairs() const { return int64_t{heads} * op.batch.tokens; }
  constexpr int64_t Pair(int token, int head) const {
    return int64_t{head} * op.batch.tokens + token;
  }
  // Among the operation's own [tokens][heads].
  constexpr int64_t Place(int token, int head) const {
    return int64_t{token} * op.shape.heads + first_head + head;
  }
  constexpr float* GivenQuery(int token, int head) const {
    return op.queries + Place(token, head) * (op.shape.key_size + op.shape.rope_size);
  }
  constexpr float* RotaryQuery(int token, int head) const {
    return GivenQuery(token, head) + op.shape.key_size;
  }
  constexpr float* AbsorbedQuery(int token, int head) const {
    return absorbed + Pair(token, head) * op.shape.latent_size;
  }
  constexpr std::byte* Page(int page) const {
    return op.cache + page * (CachedPageBytes(op.shape) + op.page_gap);
  }
};

// The passes through both expansions of the tokens that have one precision.
struct ExpansionPasses {
  int first_token = 0;
  int tokens = 0;
  int pass_tokens = 1;
  int head_passes = 0;
  Pass* list = nullptr;  // [keys, values][heads][head_passes]
};

// Scales and rotates the queries, copies them to `expanded`, and lists the passes. With the first
// heads, it also writes the cache.
void LaunchPrepareLatents(const Queue& queue, const LatentHeads& work,
                          const ExpansionPasses& coarse, const ExpansionPasses& full);

WorkRule F16LatentRule(const Queue& queue, const LatentHeads& work, RunLengths runs);
void LaunchF16LatentAttention(const Queue& queue, const LatentHeads& work, const WorkList& list);
void LaunchF32LatentAttention(const Queue& queue, const LatentHeads& work, const WorkList& list);

// Copies `expanded` to the operation's output.
void LaunchScatterValues(const Queue& queue, const LatentHeads& work);

}  // namespace bitsift::gpu
