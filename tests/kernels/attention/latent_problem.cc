#include "tests/kernels/attention/latent_problem.h"

#include <algorithm>
#include <cmath>

#include "kernels/quant/float_formats.h"
#include "tests/kernels/problems.h"

namespace bitsift {

std::vector<LatentCase> LatentCases() {
  constexpr QuantFormat kPlanes{Codec::kInt4Plus4, 32};
  const std::vector<LatentCase> shapes = {
      {"first_token", {1, 8, 8, 8, 8}, {{0, 1}}},
      {"prefill", {3, 40, 8, 24, 16}, {{0, 37}}},
      {"page_edges", {4, 32, 16, 16, 24}, {{15, 1}, {16, 1}, {17, 1}, {31, 2}, {16, 16}}},
      {"mixed_batch", {7, 24, 24, 8, 40}, {{40, 1}, {0, 19}, {5, 1}, {70, 21}}},
      {"long_context", {2, 16, 8, 8, 8}, {{600, 1}, {3, 1}}},
      {"many_heads", {128, 16, 8, 8, 8}, {{35, 1}, {2, 1}}},
      {"odd_heads", {70, 72, 8, 8, 8}, {{17, 1}, {2, 3}}},
      {"widest", {20, 512, 64, 24, 16}, {{18, 1}, {0, 1}}},
      {"widest_in_parts", {2, 512, 64, 8, 8}, {{150, 1}}},
      {"half_as_wide", {5, 256, 64, 8, 8}, {{9, 11}}},
      {"between_widths", {2, 328, 40, 8, 8}, {{20, 2}}},
      {.name = "interleaved_and_scaled",
       .shape = {5, 48, 16, 16, 16},
       .runs = {{3, 20}, {50, 1}},
       .interleaved = true,
       .query_scaling = {0.3F, 8}},
      {.name = "gaps", .shape = {2, 24, 8, 8, 8}, .runs = {{30, 5}, {20, 1}}, .page_gap = 48},
      {.name = "coarse",
       .shape = {3, 64, 8, 32, 16},
       .runs = {{9, 1}, {20, 1}, {0, 19}},
       .format = kPlanes,
       .coarse_tokens = 2},
  };
  std::vector<LatentCase> cases;
  for (const KvType type : {KvType::kF16, KvType::kF32}) {
    for (LatentCase added : shapes) {
      added.shape.kv_type = type;
      added.name += std::string("_") + KvTypeName(type);
      cases.push_back(added);
    }
  }
  for (const QuantFormat format :
       {QuantFormat{Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset},
        {Codec::kInt8, 32},
        {Codec::kFp8, 128, ScaleType::kF32},
        {Codec::kBf16, 0},
        {Codec::kF32, 0}}) {
    cases.push_back({.name = FormatName(format),
                     .shape = {3, 72, 8, 40, 24},
                     .runs = {{5, 3}, {17, 1}},
                     .format = format,
                     .input_bits = 8});
  }
  return cases;
}

std::vector<LatentCase> ModelSizedLatentCases() {
  constexpr LatentShape kDeepSeek{128, 512, 64, 128, 128};
  constexpr LatentShape kGlm{20, 512, 64, 192, 256};
  constexpr LatentShape kMistral{32, 256, 64, 64, 128};
  std::vector<LatentCase> cases = {
      {"deepseek_v3_decode_8192", kDeepSeek, {{8191, 1}}},
      {"glm4_7_flash_decode_8192", kGlm, {{8191, 1}}},
      {"glm4_7_flash_prefill_512", kGlm, {{0, 512}}},
      {"mistral_small4_decode_8192", kMistral, {{8191, 1}}},
      {"four_heads_mixed_8192", {4, 256, 64, 64, 128}, {{0, 32}, {8191, 1}}},
  };
  for (LatentCase& spec : cases) {
    spec.format = {Codec::kInt8, 32};
    spec.input_bits = 8;
  }
  return cases;
}

LatentProblem::LatentProblem(Backend& backend, const LatentCase& spec) : data_(backend) {
  constexpr int kFillTokens = 128;
  const LatentShape& shape = spec.shape;
  key_expansion_ = PackStack(
      backend, RandomSlices(spec.format, shape.heads, shape.latent_size, shape.key_size, 10));
  value_expansion_ = PackStack(
      backend, RandomSlices(spec.format, shape.heads, shape.value_size, shape.latent_size, 20));
  Batch most{.sequences = static_cast<int>(spec.runs.size())};
  for (const RunCase& run : spec.runs) {
    most.tokens += run.length;
    most.longest_context = std::max(most.longest_context, run.position + run.length);
  }
  most.tokens = std::max(most.tokens, std::min(kFillTokens, most.longest_context));
  const int64_t cache_bytes = PagesOf(spec.runs) * (backend.LatentPageBytes(shape) + spec.page_gap);
  op_ = {.batch = most,
         .shape = shape,
         // An epsilon this large shows if it is left out.
         .latent_norm = {NormKind::kRms, 0.25F,
                         data_.Put(RandomFloats(shape.latent_size, 5, 0.5F, 1.5F))},
         .key_expansion = key_expansion_.get(),
         .value_expansion = value_expansion_.get(),
         .rope = data_.Put(RandomRope(most.longest_context, shape.rope_size)),
         .interleaved = spec.interleaved,
         .scale = 4.5F / std::sqrt(static_cast<float>(shape.latent_size + shape.rope_size)),
         .query_scaling = spec.query_scaling,
         .cache =
             data_.Put(std::vector(cache_bytes, spec.empty_cache ? std::byte{0} : std::byte{0xFF})),
         .page_gap = spec.page_gap,
         .input_bits = spec.input_bits};
  Require(backend.Reserve(std::array<Op, 1>{op_}));

  // What is cached does not depend on the heads, so one is enough to fill the cache.
  op_.shape.heads = 1;
  const std::vector<std::vector<int32_t>> tables = ShuffledTables(spec.runs);
  for (size_t i = 0; i < spec.runs.size(); ++i) {
    for (int done = 0; done < spec.runs[i].position && !spec.empty_cache; done += kFillTokens) {
      SetStep({{done, std::min(kFillTokens, spec.runs[i].position - done)}}, {tables[i]},
              100 + 10 * i + done);
      Run();
    }
  }
  op_.shape.heads = shape.heads;
  op_.coarse_tokens = spec.coarse_tokens;
  SetStep(spec.runs, tables, 15);
}

void LatentProblem::SetStep(const std::vector<RunCase>& runs,
                            const std::vector<std::vector<int32_t>>& tables, uint64_t seed) {
  const LatentShape& shape = op_.shape;
  op_.batch = data_.PutBatch(runs, tables);
  const int64_t tokens = op_.batch.tokens;
  op_.queries =
      data_.Put(RandomFloats(tokens * shape.heads * (shape.key_size + shape.rope_size), seed));
  op_.latents = data_.Put(RandomFloats(tokens * (shape.latent_size + shape.rope_size), seed + 1));
  op_.output = data_.Put(std::vector(tokens * shape.heads * shape.value_size, kNan));
}

}  // namespace bitsift
