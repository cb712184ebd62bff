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
      {Codec::kInt5, 32, ScaleType::kTwoLevel, Shift::kOffset},
      {Codec::kInt4, 32, ScaleType::kBf16, Shift::kZeroPoint},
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

std::vector<ElementwiseCase> ElementwiseCases() {
  return {{"one", 1, 1}, {"odd", 7, 131}, {"prompt", 150, 72}, {"wide", 2, 5376}};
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

}  // namespace bitsift
