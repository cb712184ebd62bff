#include "tests/kernels/cases.h"

#include "absl/strings/str_cat.h"

namespace bitsift {
namespace {

constexpr QuantFormat kInt4{Codec::kInt4, 32};
constexpr QuantFormat kInt4g128{Codec::kInt4, 128};
constexpr QuantFormat kInt8{Codec::kInt8, 32};
constexpr QuantFormat kInt4Plus4{Codec::kInt4Plus4, 32};
constexpr QuantFormat kFp8{Codec::kFp8, 128};
constexpr QuantFormat kBf16{Codec::kBf16, 0};
constexpr QuantFormat kGptq{Codec::kInt4, 128, ScaleType::kF16, Shift::kZeroPoint};
constexpr QuantFormat kQ4K{Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset};
constexpr QuantFormat kMxfp4{Codec::kFp4, 32, ScaleType::kBf16};

// The ways in which a model uses the operation.
std::vector<LinearCase> FusedCases(QuantFormat format, int tokens) {
  return {
      {.name = "qkv",
       .tokens = tokens,
       .columns = 96,
       .matrices = {{format, 72}, {format, 24}, {format, 24}},
       .norm = NormKind::kRms,
       .bias = true},
      {.name = "gated",
       .tokens = tokens,
       .columns = 80,
       .matrices = {{format, 53}, {format, 53}},
       .norm = NormKind::kRms,
       .bias = true,
       .activation = Activation::kSilu,
       .gated = true},
      {.name = "gelu",
       .tokens = tokens,
       .columns = 72,
       .matrices = {{format, 45}},
       .norm = NormKind::kLayer,
       .bias = true,
       .activation = Activation::kGeluTanh},
      {.name = "exact_gelu",
       .tokens = tokens,
       .columns = 72,
       .matrices = {{format, 45}},
       .bias = true,
       .activation = Activation::kGelu},
      {.name = "residual",
       .tokens = tokens,
       .columns = 160,
       .matrices = {{format, 37}},
       .bias = true,
       .accumulate = true,
       .scale = 0.75F},
      {.name = "head",
       .tokens = tokens,
       .columns = 64,
       .matrices = {{format, 331}},
       .norm = NormKind::kRms,
       .chosen_rows = true},
      {.name = "mixed",
       .tokens = tokens,
       .columns = 192,
       .matrices = {{format, 19}, {kFp8, 33}, {kInt8, 7}},
       .bias = true},
      {.name = "mixed_gated",
       .tokens = tokens,
       .columns = 64,
       .matrices = {{format, 21}, {kInt8, 21}},
       .activation = Activation::kSilu,
       .gated = true},
      {.name = "beyond_f16",
       .tokens = tokens,
       .columns = 128,
       .matrices = {{format, 32}},
       .input_exponent = 18},
      {.name = "below_f16",
       .tokens = tokens,
       .columns = 128,
       .matrices = {{format, 32}},
       .input_exponent = -26},
  };
}

// Uses that differ from those only in the epilogue, or in the number of matrices. Products of
// inputs this large often pass kSwigluLimit.
std::vector<LinearCase> EpilogueCases(int tokens) {
  const auto clamped = [&](const char* name, QuantFormat up) {
    return LinearCase{.name = name,
                      .tokens = tokens,
                      .columns = 64,
                      .matrices = {{kInt4, 21}, {up, 21}},
                      .bias = true,
                      .activation = Activation::kClampedSwiglu,
                      .gated = true,
                      .accumulate = true,
                      .input_exponent = 2,
                      .scale = 0.75F};
  };
  return {
      clamped("clamped", kInt4),
      clamped("mixed_clamped", kInt8),
      {.name = "relu_squared",
       .tokens = tokens,
       .columns = 72,
       .matrices = {{kInt4, 45}},
       .bias = true,
       .activation = Activation::kReluSquared},
      {.name = "four",
       .tokens = tokens,
       .columns = 64,
       .matrices = {{kInt4, 35}, {kInt4, 1}, {kInt4, 16}, {kInt4, 3}},
       .norm = NormKind::kRms,
       .bias = true},
      {.name = "four_mixed",
       .tokens = tokens,
       .columns = 64,
       .matrices = {{kInt4, 17}, {kBf16, 1}, {kInt8, 6, 3}, {kInt8, 5, 1}},
       .bias = true},
  };
}

// The experts of the families that are not plain SwiGLU.
std::vector<ExpertsCase> ExpertVariants(int tokens) {
  const auto variant = [&](const char* name, ExpertsCase spec) {
    spec.name = absl::StrCat(name, "_", tokens);
    spec.tokens = tokens;
    spec.experts = 5;
    spec.choices = 2;
    spec.width = 104;
    spec.size = 49;
    return spec;
  };
  constexpr Activation kClamped = Activation::kClampedSwiglu;
  constexpr Activation kRelu = Activation::kReluSquared;
  return {
      variant("clamped", {.format = kMxfp4, .activation = kClamped, .biases = true}),
      variant("mixed_clamped",
              {.format = kMxfp4, .activation = kClamped, .up_format = kInt8, .biases = true}),
      variant("mixed", {.format = kQ4K, .up_format = kFp8, .in_place = false}),
      variant("mixed_mapped", {.format = kGptq, .input_maps = true, .up_format = kInt8}),
      variant("ungated", {.format = kInt4,
                          .activation = kRelu,
                          .gated = false,
                          .biases = true,
                          .in_place = false,
                          .accumulate = false}),
      variant("overwritten", {.format = kInt4Plus4,
                              .coarse_tokens = tokens / 2,
                              .up_format = kInt4,
                              .accumulate = false}),
  };
}

void AddNamed(LinearCase added, std::vector<LinearCase>& cases) {
  absl::StrAppend(&added.name, "_", FormatName(added.matrices[0].format), "_", added.tokens, "x",
                  added.columns, "x", added.matrices[0].rows);
  cases.push_back(std::move(added));
}

}  // namespace

std::vector<QuantFormat> TestedFormats() {
  std::vector<QuantFormat> formats = {
      kInt4g128,
      {Codec::kInt4, 96},
      {Codec::kInt4, 16},
      {Codec::kInt4Plus4, 48},
      {Codec::kInt8, kWholeRow},
      {Codec::kFp6, 16},
      kGptq,
      {Codec::kInt8, 48, ScaleType::kF32, Shift::kZeroPoint},
      {Codec::kInt3, kWholeRow, ScaleType::kBf16, Shift::kZeroPoint},
      {Codec::kInt5, 32, ScaleType::kF16, Shift::kOffset},
      {Codec::kInt8, 32, ScaleType::kF16, Shift::kOffset},
      kQ4K,
      {Codec::kInt2, 16, ScaleType::kTwoLevel, Shift::kOffset},
      {Codec::kInt6, 16, ScaleType::kTwoLevel},
      {Codec::kIq2, 16, ScaleType::kTwoLevel},
      {Codec::kIq4, 32, ScaleType::kTwoLevel},
      {Codec::kFp4, 16, ScaleType::kE4m3},
      kMxfp4,
      {Codec::kNf4, 64, ScaleType::kF32},
      {Codec::kFp8, 128, ScaleType::kF32}};
  for (const CodecInfo& codec : AllCodecs())
    formats.push_back({codec.codec, codec.default_group_size});
  return formats;
}

std::vector<LinearCase> LinearCases() {
  struct Size {
    int tokens;
    int64_t columns;
    int64_t rows;
  };
  std::vector<LinearCase> cases;
  for (const QuantFormat format : TestedFormats()) {
    for (const Size size : {Size{1, 1, 1},
                            {1, 576, 200},
                            {2, 10944, 17},
                            {7, 131, 65},
                            {9, 896, 48},
                            {19, 2880, 16},
                            {34, 200, 33},
                            {131, 297, 70}}) {
      // Long rows try the loops, which all codecs share.
      if (size.columns > 1000 && format.codec != Codec::kInt4 && format.codec != Codec::kBf16)
        continue;
      AddNamed({"plain", size.tokens, size.columns, {{format, size.rows}}}, cases);
    }
  }
  for (const QuantFormat format : {kInt4, kBf16}) {
    for (const int tokens : {1, 13, 133}) {
      for (const LinearCase& fused : FusedCases(format, tokens)) AddNamed(fused, cases);
    }
  }
  for (const auto& [tokens, coarse] : {std::pair{1, 1}, {2, 1}, {13, 5}, {170, 99}}) {
    for (LinearCase fused : FusedCases(kInt4Plus4, tokens)) {
      if (tokens > 13 && fused.name != "gated" && fused.name != "head") continue;
      fused.name += "_coarse";
      fused.coarse_tokens = coarse;
      AddNamed(fused, cases);
    }
  }
  for (const int tokens : {1, 13, 70}) {
    for (const LinearCase& fused : EpilogueCases(tokens)) AddNamed(fused, cases);
  }
  // Matrices with the same input map, and with one each.
  for (const auto& [tokens, step] : {std::pair{1, 0}, {2, 1}, {21, 1}, {101, 1}}) {
    for (LinearCase fused : FusedCases(kGptq, tokens)) {
      fused.name += "_mapped";
      for (size_t i = 0; i < fused.matrices.size(); ++i) fused.matrices[i].input_map = 3 + i * step;
      AddNamed(fused, cases);
    }
  }
  // Long rows and many tokens at once, where the CPU keeps its inputs in several pieces.
  AddNamed({"long_mapped", 101, 600, {{kGptq, 9, 3}, {kGptq, 5, 4}}}, cases);
  AddNamed({.name = "long_coarse",
            .tokens = 101,
            .columns = 600,
            .matrices = {{kInt4Plus4, 9}},
            .coarse_tokens = 7},
           cases);
  AddNamed({"tall", 2, 40, {{kInt8, 50257}}}, cases);
  return cases;
}

std::vector<ExpertsCase> ExpertsCases() {
  std::vector<ExpertsCase> cases = {
      {"one_of_one", kInt4, 1, 1, 1, 32, 16},
      {"one_token", kInt4, 1, 64, 2, 200, 72},
      {"long_rows", kInt4, 2, 4, 2, 1100, 24},
      {"all_experts", kInt8, 3, 5, 5, 48, 88},
      {"many_experts", kInt4, 9, 300, 8, 32, 16},
      {"prompt", kInt4, 150, 7, 2, 72, 40},
      {"crowded", kBf16, 131, 6, 2, 40, 24, 0, true},
      {"mapped", kGptq, 23, 5, 2, 136, 72, 0, false, true},
      {"coarse", kInt4Plus4, 1, 4, 2, 96, 40, 1},
      {"mixed_precision", kInt4Plus4, 21, 4, 2, 96, 40, 9},
  };
  for (const QuantFormat format : TestedFormats()) {
    cases.push_back({FormatName(format), format, 5, 4, 2, 104, 49});
  }
  for (const int tokens : {1, 11, 50}) {
    for (const ExpertsCase& variant : ExpertVariants(tokens)) cases.push_back(variant);
  }
  return cases;
}

std::vector<AttentionCase> AttentionCases() {
  const std::vector<AttentionCase> shapes = {
      {"first_token", {2, 1, 16}, {{0, 1}}},
      {"prefill", {9, 3, 64}, {{0, 37}}},
      {"page_edges", {4, 2, 32}, {{15, 1}, {16, 1}, {17, 1}, {31, 2}, {16, 16}}},
      {"mixed_batch", {7, 1, 24}, {{40, 1}, {0, 19}, {5, 1}, {70, 21}}},
      {"no_rope", {3, 3, 80}, {{3, 20}, {9, 1}}, false},
      {"head_norms", {4, 1, 128}, {{20, 5}, {33, 1}}, true, true},
      {"norms_span_heads", {6, 2, 24}, {{7, 3}, {0, 1}}, true, true, true},
      {"long_context", {2, 1, 8}, {{1100, 1}, {3, 1}}},
      {"long_chunk", {2, 2, 16}, {{250, 70}}},
      {"widest_head", {2, 1, 256}, {{18, 3}}},
      {"large_group", {20, 1, 16}, {{35, 1}, {2, 3}}},
      {"partial_rope", {4, 2, 80}, {{3, 20}, {9, 1}}, true, true, false, 60},
      {"one_pair_turns", {2, 1, 16}, {{17, 2}}, true, false, false, 14},
      {.name = "capped", .shape = {4, 2, 32}, .runs = {{0, 21}, {90, 1}}, .score_cap = 3},
      {.name = "window_of_one", .shape = {2, 1, 16}, .runs = {{0, 19}, {32, 1}}, .window = 1},
      {.name = "window_edges",
       .shape = {4, 2, 32},
       .runs = {{30, 1}, {31, 1}, {32, 1}, {46, 3}, {0, 70}},
       .window = 32},
      {.name = "window_across_chunks", .shape = {2, 2, 16}, .runs = {{250, 40}}, .window = 5},
      {.name = "capped_window_in_parts",
       .shape = {2, 1, 8},
       .runs = {{700, 9}, {3, 1}},
       .score_cap = 50,
       .window = 301},
      // The first sequence's page table starts before its allocation, in a prompt and in decoding.
      {.name = "freed_pages", .shape = {4, 2, 32}, .runs = {{303, 20}, {100, 3}}, .window = 48},
      {.name = "freed_pages_decode",
       .shape = {2, 1, 8},
       .runs = {{335, 1}, {40, 1}},
       .window = 288},
      {.name = "smoothed", .shape = {6, 2, 40}, .runs = {{3, 20}, {9, 1}}, .smoothed = true},
      {.name = "smoothed_decode",
       .shape = {6, 2, 40},
       .runs = {{20, 1}, {9, 1}},
       .unrotated = 8,
       .smoothed = true},
      {.name = "two_ropes", .shape = {4, 2, 32}, .runs = {{3, 9}, {9, 1}}, .short_rope = true},
      {.name = "two_ropes_decode",
       .shape = {4, 2, 32},
       .runs = {{3, 1}, {9, 1}},
       .short_rope = true},
  };
  std::vector<AttentionCase> cases;
  for (const auto& [type, suffix] : {std::pair{KvType::kF16, "_f16"},
                                     {KvType::kF32, "_f32"},
                                     {KvType::kInt8, "_int8"},
                                     {KvType::kFp8, "_fp8"}}) {
    for (AttentionCase added : shapes) {
      added.shape.kv_type = type;
      added.name += suffix;
      cases.push_back(added);
    }
  }
  return cases;
}

std::vector<ElementwiseCase> ElementwiseCases() {
  return {{"one", 1, 1}, {"odd", 7, 131}, {"prompt", 150, 72}, {"wide", 2, 5376}};
}

std::vector<SampleCase> SampleCases() {
  return {
      {"greedy", 5, 331, {.temperature = 0}},
      {"greedy_ties", 5, 2000, {.temperature = 0}, false, true},
      {"one_token", 2, 1, {}},
      {"plain", 16, 331, {}},
      {"hot", 8, 1000, {.temperature = 1.7F}},
      {"coldest", 4, 331, {.temperature = 1e-44F}},
      {"hottest", 4, 331, {.temperature = 3e38F}},
      {"top_k", 16, 1000, {.temperature = 2, .top_k = 5}},
      {"top_k_hot", 8, 331, {.temperature = 1e9F, .top_k = 2}},
      {"top_k_ties", 16, 1000, {.top_k = 3}, false, true},
      {"top_k_of_all", 4, 331, {.top_k = 1 << 30}},
      {"top_p", 16, 1000, {.temperature = 1.3F, .top_p = 0.6F}},
      {"top_p_ties", 16, 1000, {.top_p = 0.3F}, false, true},
      {"top_p_least", 4, 331, {.top_p = 1e-9F}},
      {"min_p", 16, 1000, {.min_p = 0.2F}},
      {"min_p_most", 4, 331, {.min_p = 1}},
      {"all_filters", 3, 50257, {.temperature = 0.8F, .top_k = 40, .top_p = 0.9F, .min_p = 0.02F}},
      {"repetition", 16, 50, {.repetition_penalty = 1.8F, .temperature = 0}},
      {"presence", 16, 50, {.presence_penalty = 1.5F, .temperature = 0}},
      {"frequency", 16, 50, {.frequency_penalty = -0.9F, .temperature = 0}},
      {"all_penalties", 16, 50, {1.3F, 0.5F, 0.4F, 0.9F, 10}},
      {"masked", 16, 1000, {1.3F, 0.5F, 0.4F, 0.9F, 400, 0.95F}, false, false, true},
      {"masked_hottest", 16, 331, {.temperature = 3e38F}, false, false, true},
      {"forced", 3, 50257, {.presence_penalty = 1}, true},
  };
}

std::vector<LinearCase> ModelSizedLinearCases() {
  struct Layer {
    const char* model;
    int64_t hidden;
    int64_t kv;
    int64_t inner;
  };
  std::vector<LinearCase> cases;
  for (const auto [model, hidden, kv, inner] :
       {Layer{"smollm2_135m", 576, 192, 1536}, {"llama3_8b", 4096, 1024, 14336}}) {
    for (const QuantFormat f : {kInt4, kInt4g128, kInt8, kFp8}) {
      for (const int tokens : {1, 8, 16, 17, 64, 65, 128, 129, 256, 512, 1024, 4096}) {
        // The middle and the largest batches only as the GPU's targets have them.
        if (tokens > 16 && tokens != 128 && f != kInt4g128) continue;
        const std::string name = model;
        AddNamed({name + "_qkv", tokens, hidden, {{f, hidden}, {f, kv}, {f, kv}}, NormKind::kRms},
                 cases);
        AddNamed({.name = name + "_out",
                  .tokens = tokens,
                  .columns = hidden,
                  .matrices = {{f, hidden}},
                  .accumulate = true},
                 cases);
        AddNamed({.name = name + "_up",
                  .tokens = tokens,
                  .columns = hidden,
                  .matrices = {{f, inner}, {f, inner}},
                  .norm = NormKind::kRms,
                  .activation = Activation::kSilu,
                  .gated = true},
                 cases);
        AddNamed({.name = name + "_down",
                  .tokens = tokens,
                  .columns = inner,
                  .matrices = {{f, hidden}},
                  .accumulate = true},
                 cases);
      }
    }
  }
  return cases;
}

std::vector<ExpertsCase> ModelSizedExpertsCases() {
  std::vector<ExpertsCase> cases;
  for (const int tokens : {1, 16, 512}) {
    cases.push_back({absl::StrCat("qwen3_30b_int4g32_", tokens), kInt4, tokens, 128, 8, 2048, 768});
    for (const auto& [name, format] : {std::pair{"mxfp4", kMxfp4}, {"int4g32", kInt4}}) {
      cases.push_back({.name = absl::StrCat("gpt_oss_20b_", name, "_", tokens),
                       .format = format,
                       .tokens = tokens,
                       .experts = 32,
                       .choices = 4,
                       .width = 2880,
                       .size = 2880,
                       .activation = Activation::kClampedSwiglu,
                       .biases = true});
    }
  }
  return cases;
}

std::vector<AttentionCase> ModelSizedAttentionCases() {
  return {
      {"smollm2_135m_prefill_512", {9, 3, 64}, {{0, 512}}},
      {"smollm2_135m_decode_4096", {9, 3, 64}, {{4095, 1}}},
      {"llama3_8b_prefill_512", {32, 8, 128}, {{0, 512}}},
      {"llama3_8b_decode_8192", {32, 8, 128}, {{8191, 1}}},
      {"llama3_8b_decode_64x256", {32, 8, 128}, std::vector<RunCase>(64, {255, 1})},
      // Filling these caches would take far longer than timing them.
      {.name = "qwen3_5_35b_prefill_2048",
       .shape = {16, 2, 256},
       .runs = {{1536, 512}},
       .empty_cache = true},
      {.name = "qwen3_5_35b_decode_8192",
       .shape = {16, 2, 256},
       .runs = {{8191, 1}},
       .empty_cache = true},
      {.name = "gemma4_31b_prefill_2048",
       .shape = {32, 4, 512},
       .runs = {{1536, 512}},
       .empty_cache = true},
      {.name = "gemma4_31b_decode_8192",
       .shape = {32, 4, 512},
       .runs = {{8191, 1}},
       .empty_cache = true},
      {.name = "gpt_oss_decode_8192",
       .shape = {64, 8, 64},
       .runs = {{8191, 1}},
       .empty_cache = true,
       .sinks = true},
  };
}

std::vector<SampleCase> ModelSizedSampleCases() {
  return {
      {"llama3_greedy", 1, 128256, {.temperature = 0}},
      {"llama3_top_p", 1, 128256, {.temperature = 0.6F, .top_p = 0.9F}},
      {"llama3_all_filters_64", 64, 128256, {.top_k = 40, .top_p = 0.9F, .min_p = 0.02F}},
  };
}

}  // namespace bitsift
