// More tests of every back end: the options of attention, and latent attention.

#include <algorithm>
#include <cmath>

#include "kernels/reference/reference_backend.h"
#include "tests/kernels/attention/attention_checks.h"
#include "tests/kernels/attention/latent_problem.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

// Each with a prompt, and then with every run cut to one token.
std::vector<AttentionCase> OptionCases() {
  const std::vector<RunCase> runs = {{3, 14}, {33, 1}};
  std::vector<AttentionCase> cases = {
      {.name = "heads_of_512", .shape = {8, 1, 512}, .runs = {{15, 3}, {0, 1}}},
      {.name = "large_group_of_512", .shape = {16, 1, 512}, .runs = {{2, 2}}},
      {.name = "heads_of_328", .shape = {4, 2, 328}, .runs = {{16, 2}}, .unrotated = 200},
      {.name = "wide_heads_in_parts", .shape = {1, 1, 264}, .runs = {{140, 2}}, .sinks = true},
      {.name = "gated",
       .shape = {8, 1, 256},
       .runs = {{16, 2}},
       .head_norms = true,
       .unrotated = 192,
       .extra_width = 2048},
      {.name = "unaligned", .shape = {4, 2, 24}, .runs = runs, .extra_width = 3},
      {.name = "value_norm", .shape = {4, 2, 40}, .runs = runs, .value_norm = true},
      {.name = "values_from_keys",
       .shape = {4, 2, 40},
       .runs = runs,
       .head_norms = true,
       .smoothed = true,
       .source = KvSource::kKeys,
       .extra_width = 1,
       .value_norm = true},
      {.name = "values_from_keys_that_span_heads",
       .shape = {4, 2, 16},
       .runs = runs,
       .head_norms = true,
       .norms_span_heads = true,
       .source = KvSource::kKeys},
      {.name = "shared_cache",
       .shape = {6, 2, 32},
       .runs = runs,
       .head_norms = true,
       .window = 20,
       .smoothed = true,
       .source = KvSource::kCache},
      {.name = "shared_cache_that_spans_heads",
       .shape = {2, 2, 16},
       .runs = runs,
       .head_norms = true,
       .norms_span_heads = true,
       .source = KvSource::kCache,
       .extra_width = 5},
      {.name = "scaled_queries", .shape = {2, 1, 16}, .runs = runs, .query_scaling = {0.3F, 8}},
      {.name = "sinks",
       .shape = {16, 2, 64},
       .runs = runs,
       .score_cap = 5,
       .window = 12,
       .sinks = true},
      {.name = "sinks_in_parts", .shape = {2, 1, 8}, .runs = {{520, 2}}, .sinks = true},
      {.name = "gaps", .shape = {4, 2, 32}, .runs = runs, .page_gap = 48},
  };
  for (size_t i = 0, prompts = cases.size(); i < prompts; ++i) {
    AttentionCase decode = cases[i];
    decode.name += "_decode";
    for (RunCase& run : decode.runs) run.length = 1;
    cases.push_back(decode);
  }
  return cases;
}

// The last `kept` of every `period` elements.
template <typename T>
std::vector<T> EndsOf(const std::vector<T>& values, int64_t period, int64_t kept) {
  std::vector<T> ends;
  for (auto next = values.begin(); next != values.end(); next += period)
    ends.insert(ends.end(), next + period - kept, next + period);
  return ends;
}

}  // namespace

void CheckAttentionOptions(Backend& backend, KvType type) {
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  const DeviceData data(backend);
  for (AttentionCase spec : OptionCases()) {
    spec.shape.kv_type = type;
    AttentionProblem problem(backend, spec);
    const AttentionOp& op = problem.op();
    const int64_t page_bytes = backend.KvPageBytes(spec.shape) + spec.page_gap;
    const auto others_bytes = [&] {
      return EndsOf(data.Get(op.cache, PagesOf(spec.runs) * page_bytes), page_bytes,
                    spec.source == KvSource::kCache ? page_bytes : spec.page_gap);
    };
    const auto extras = [&] {
      return EndsOf(data.Get(op.qkv, op.batch.tokens * op.row_width()), op.row_width(),
                    op.extra_width);
    };
    const std::vector<std::byte> bytes_before = others_bytes();
    const std::vector<float> extras_before = extras();
    problem.Run();
    EXPECT_TRUE(others_bytes() == bytes_before) << spec.name;
    EXPECT_TRUE(extras() == extras_before) << spec.name;

    // As in AttentionMatchesTheReference. A norm takes the values from within 1 to within 2.
    const double rounding =
        type != KvType::kF32 ? 0x1p-12 : 0x1p-24 * std::sqrt(spec.shape.head_size);
    const double tolerance = kDeviations * 2 * rounding * (spec.value_norm ? 2 : 1);
    EXPECT_TRUE(AllNear(problem.Output(), Solve<AttentionProblem>(*reference, spec),
                        [&](size_t) { return tolerance; }))
        << spec.name << " " << KvTypeName(type);
  }
}

void CheckLatentCases(Backend& backend, Arithmetic arithmetic) {
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  for (const LatentCase& spec : LatentCases()) {
    // The norm stands for inputs that are not exact.
    double product = RelativeError(
        arithmetic,
        {.columns = spec.shape.latent_size, .matrices = {{spec.format}}, .norm = NormKind::kRms});
    if (arithmetic == Arithmetic::kInt8OrF32 && spec.input_bits == 16 &&
        cpu::MultipliesInIntegers(spec.format.codec))
      product /= 254;
    const double cache = spec.shape.kv_type == KvType::kF32 ? 0 : 0x1p-12;
    // Both errors reach the scores, which have a deviation of 2, and again the values.
    const double tolerance = kDeviations * std::sqrt(5.0) * std::hypot(product, cache);
    LatentProblem problem(backend, spec);
    problem.Run();
    EXPECT_TRUE(AllNear(problem.Output(), Solve<LatentProblem>(*reference, spec), [&](size_t) {
      return tolerance;
    })) << spec.name;

    const int64_t page_bytes = backend.LatentPageBytes(spec.shape) + spec.page_gap;
    EXPECT_THAT(EndsOf(DeviceData(backend).Get(problem.op().cache, PagesOf(spec.runs) * page_bytes),
                       page_bytes, spec.page_gap),
                testing::Each(std::byte{0xFF}));
  }
}

TEST_P(BackendTest, AttentionsOptionsMatchTheReference) {
  for (const KvType type : {KvType::kF16, KvType::kF32, KvType::kInt8, KvType::kFp8})
    CheckAttentionOptions(*backend, type);
}

TEST_P(BackendTest, LatentAttentionMatchesTheReference) {
  CheckLatentCases(*backend, GetParam().arithmetic);
}

TEST_P(BackendTest, ScratchFromALatentShapeServesSmallerOnes) {
  const Weights keys({}, 72, 40, 9);
  const Weights values({}, 24, 72, 9);
  const int64_t bytes = Require(backend->Reserve(std::array<Op, 1>{
      LatentAttentionOp{.batch = {.tokens = 50, .sequences = 2, .longest_context = 50},
                        .shape = {9, 72, 16, 40, 24},
                        .key_expansion = &keys,
                        .value_expansion = &values}}));
  for (const KvType type : {KvType::kF16, KvType::kF32}) {
    Solve<LatentProblem>(
        *backend, LatentCase{"", {8, 64, 16, 40, 8, type}, {{49, 1}, {0, 9}}, {Codec::kInt4, 32}});
  }
  EXPECT_EQ(Require(backend->Reserve({})), bytes);
}

}  // namespace bitsift
