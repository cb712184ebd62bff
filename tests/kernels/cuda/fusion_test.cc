// Operations that the GPU runs as one, if it is given them in a list.

#include <array>

#include "kernels/gpu_backend.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/logits/logit_problems.h"
#include "tests/kernels/problems.h"

namespace bitsift {
namespace {

using GpuFusionTest = GpuFixture;

constexpr QuantFormat kFusedFormat{Codec::kInt4, 32};

void RunList(Backend& backend, std::span<const Op> ops, bool fused) {
  Require(backend.Reserve(ops));
  if (fused) return backend.RunAll(ops);
  for (const Op& op : ops) backend.Run(op);
}

// Up to 16 tokens, a router of 16 bits takes the routing into its own kernel.
TEST_F(GpuFusionTest, RoutedExpertsGiveTheSameBits) {
  for (const QuantFormat router_format :
       {QuantFormat{Codec::kBf16}, {Codec::kF32}, {Codec::kInt8, 32}}) {
    for (const int tokens : {1, 7, 16, 40}) {
      const auto run = [&](bool fused) {
        const ExpertsProblem experts(*backend, {"", kFusedFormat, tokens, 70, 3, 1088, 16});
        const LinearProblem router(*backend, {"", tokens, 1088, {{router_format, 70}}});
        const RouteOp route{.tokens = tokens,
                            .experts = 70,
                            .logits = router.op().output,
                            .renormalize = true,
                            .routes = experts.op().routes};
        RunList(*backend, std::array<Op, 3>{router.op(), route, experts.op()}, fused);
        return experts.Output();
      };
      EXPECT_EQ(run(true), run(false)) << FormatName(router_format) << " for " << tokens;
    }
  }
}

// Other leaders would give another threshold, and so leave out other rows. The cases share a back
// end, so each also needs the leaders of the one before it to have been cleared.
TEST_F(GpuFusionTest, AScanPicksTheLeadersThatASearchFinds) {
  for (const QuantFormat format : {QuantFormat{Codec::kInt4Plus4, 32}, {Codec::kBf16}}) {
    for (const auto& [tokens, rows] : {std::pair{1, 9003}, {3, 8192}, {13, 8210}}) {
      const auto run = [&](bool fused) {
        const RescoreProblem head(
            *backend,
            {.format = format, .rows = rows, .columns = 64, .top_k = 20, .tokens = tokens});
        RunList(*backend, std::array<Op, 2>{head.op().Scan(), head.op()}, fused);
        return head.Output();
      };
      const std::vector<float> expected = run(false);
      EXPECT_GT(std::ranges::count(expected, -INFINITY), tokens * rows / 2);
      EXPECT_EQ(run(true), expected) << FormatName(format) << " for " << tokens;
    }
  }
}

struct MlpResult {
  std::vector<float> outputs;
  bool was_handed_over = false;
};

MlpResult RunMlp(Backend& backend, QuantFormat format, int input_exponent, bool fused) {
  constexpr int kTokens = 70;
  constexpr int64_t kHiddenSize = 160;
  const LinearProblem up(backend, {.tokens = kTokens,
                                   .columns = 64,
                                   .matrices = {{format, kHiddenSize}, {format, kHiddenSize}},
                                   .activation = Activation::kSilu,
                                   .gated = true,
                                   .input_exponent = input_exponent});
  const LinearProblem down(backend, {"", kTokens, kHiddenSize, {{format, 40}}});
  LinearOp first = up.op();
  first.has_transient_output = true;
  LinearOp second = down.op();
  second.input = first.output;
  RunList(backend, std::array<Op, 2>{first, second}, fused);
  // The floats' second half is never written if they are handed over.
  return {down.Output(), std::isnan(up.Output().back())};
}

testing::Matcher<std::vector<float>> HasOutputsOf(const MlpResult& expected) {
  const float peak = std::ranges::max(expected.outputs);
  return testing::Pointwise(testing::FloatNear(0x1p-20F * peak), expected.outputs);
}

// The hidden values of the larger inputs are far beyond f16, and those of the smaller far below.
TEST_F(GpuFusionTest, AnMlpHandsOverHiddenValuesOfAnySize) {
  for (const int exponent : {-20, 0, 20}) {
    const MlpResult fused = RunMlp(*backend, kFusedFormat, exponent, true);
    EXPECT_THAT(fused.outputs, HasOutputsOf(RunMlp(*backend, kFusedFormat, exponent, false)));
    EXPECT_EQ(fused.was_handed_over, AsGpu(*backend)->fast_paths().wgmma);
  }
}

TEST_F(GpuFusionTest, AnMlpRoundsItsHiddenValuesOnlyOnce) {
  for (const GemmType activations : {GemmType::k16Bit, GemmType::kInt8, GemmType::kFp8}) {
    const auto gpu = CreateCudaBackend(0, {.gpu = {.activations = activations}});
    if (activations == GemmType::kFp8 && absl::IsFailedPrecondition(gpu.status())) continue;
    ASSERT_OK(gpu);
    for (const QuantFormat format : {kFusedFormat, {Codec::kF16}, {Codec::kBf16}, {Codec::kF32}}) {
      EXPECT_THAT(RunMlp(**gpu, format, 0, true).outputs,
                  HasOutputsOf(RunMlp(**gpu, format, 0, false)))
          << FormatName(format) << " with activations of type " << static_cast<int>(activations);
    }
  }
}

}  // namespace
}  // namespace bitsift
