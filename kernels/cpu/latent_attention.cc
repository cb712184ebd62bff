// Latent attention is attention to one KV head, between two grouped GEMMs that have a slice for
// each head. A pair is one head of one token.

#include <algorithm>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/linear.h"

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<TokenGroup> kHeadGroups{{"latent attention's groups of tokens"}};
// [heads][tokens]: each pair's place in [tokens][heads].
constexpr ScratchArray<int32_t> kHeadRows{{"latent attention's rows"}};
// [heads][tokens][key_size], and later [heads][tokens][value_size].
constexpr ScratchArray<float> kExpanded{{"latent attention's queries and values"}};
// [heads][tokens][latent_size] of absorbed queries, and later [tokens][heads][latent_size] of sums.
constexpr ScratchArray<float> kAbsorbed{{"latent attention's sums"}};
// [tokens][heads][latent_size + rope_size]
constexpr ScratchArray<float> kLatentQueries{{"latent attention's absorbed queries"}};

// A long prompt goes through a few heads at a time, since a pair takes about 10 KiB.
constexpr int kMostHeadPairs = 4096;

// The attention from `heads` of the heads.
AttentionOp AsAttention(const LatentAttentionOp& op, int heads) {
  return {.batch = op.batch,
          .shape = {heads, 1, op.shape.latent_size + op.shape.rope_size, op.shape.kv_type},
          .source = KvSource::kCache,
          .scale = op.scale,
          .query_scaling = op.query_scaling,
          .cache = op.cache,
          .page_gap = op.page_gap};
}

void AttendFromHeads(Device& device, const LatentAttentionOp& op, int first_head, int heads) {
  const LatentShape& shape = op.shape;
  const int tokens = op.batch.tokens;
  const std::span<TokenGroup> groups = device.scratch[kHeadGroups].first(heads);
  for (int head = 0; head < heads; ++head)
    groups[head] = {first_head + head, head * tokens, tokens, op.coarse_tokens};
  int32_t* const rows = device.scratch[kHeadRows].data();
  float* const expanded = device.scratch[kExpanded].data();
  float* const absorbed = device.scratch[kAbsorbed].data();
  AttentionOp attention = AsAttention(op, heads);
  attention.qkv = device.scratch[kLatentQueries].data();
  attention.output = absorbed;

  // Calls visit(its place in [heads][tokens], its place among all the operation's heads).
  const auto for_each_pair = [&](int64_t floats, const auto& visit) {
    device.ForEach(int64_t{heads} * tokens, floats, [&](int64_t pair, int /*thread*/) {
      visit(pair, pair % tokens * shape.heads + first_head + pair / tokens);
    });
  };
  const int64_t query_size = shape.key_size + shape.rope_size;
  for_each_pair(shape.key_size, [&](int64_t pair, int64_t given) {
    rows[pair] = pair % tokens * heads + pair / tokens;
    std::copy_n(op.queries + given * query_size, shape.key_size, expanded + pair * shape.key_size);
  });
  Gemm(device,
       {.tokens = heads * tokens,
        .input = expanded,
        .weights = {op.key_expansion},
        .output = absorbed,
        .input_bits = op.input_bits},
       groups);
  for_each_pair(attention.shape.head_size, [&](int64_t pair, int64_t given) {
    float* query = attention.qkv + int64_t{rows[pair]} * attention.shape.head_size;
    query = std::copy_n(absorbed + pair * shape.latent_size, shape.latent_size, query);
    std::copy_n(op.queries + given * query_size + shape.key_size, shape.rope_size, query);
  });
  AttendToCache(device, {&attention, shape.latent_size});
  Gemm(device,
       {.tokens = heads * tokens,
        .input = absorbed,
        .input_rows = rows,
        .weights = {op.value_expansion},
        .output = expanded,
        .input_bits = op.input_bits},
       groups);
  for_each_pair(shape.value_size, [&](int64_t pair, int64_t given) {
    std::copy_n(expanded + pair * shape.value_size, shape.value_size,
                op.output + given * shape.value_size);
  });
}

}  // namespace

template <>
void Plan(const Device& device, const LatentAttentionOp& op, ScratchSizes& sizes) {
  const LatentShape& shape = op.shape;
  const int64_t pairs = std::min<int64_t>(int64_t{op.batch.tokens} * shape.heads,
                                          std::max(op.batch.tokens, kMostHeadPairs));
  const AttentionOp attention = AsAttention(op, shape.heads);
  PlanAttention(device, {&attention, shape.latent_size}, sizes);
  PlanGroupedGemm(device, pairs, std::max(shape.key_size, shape.latent_size), shape.heads, sizes);
  sizes.Need(kHeadGroups, shape.heads);
  sizes.Need(kHeadRows, pairs);
  sizes.Need(kExpanded, pairs * std::max(shape.key_size, shape.value_size));
  sizes.Need(kAbsorbed, pairs * shape.latent_size);
  sizes.Need(kLatentQueries, pairs * attention.shape.head_size);
}

template <>
void Run(Device& device, const LatentAttentionOp& op) {
  const LatentShape& shape = op.shape;
  if (op.batch.tokens == 0) return;
  device.ForEach(op.batch.tokens, shape.latent_size + int64_t{shape.heads} * shape.rope_size,
                 [&](int64_t token, int /*thread*/) { device.kernels.prepare_latent(op, token); });
  const int at_once = std::max(1, kMostHeadPairs / op.batch.tokens);
  for (int head = 0; head < shape.heads; head += at_once)
    AttendFromHeads(device, op, head, std::min(at_once, shape.heads - head));
}

}  // namespace bitsift::cpu
