// The paths and limits that only the CUDA back end has.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <thread>

#include "absl/strings/match.h"
#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/gpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

constexpr QuantFormat kInt4{Codec::kInt4, 32};
constexpr QuantFormat kInt8g64{Codec::kInt8, 64};
constexpr QuantFormat kF32{Codec::kF32, 0};
constexpr gpu::KernelChoice kCublas{gpu::GemmKernel::kCublas};

bool GpuRequired() { return std::getenv("BITSIFT_REQUIRE_GPU") != nullptr; }

// Six deviations of rounding both operands to f16, relative to the typical size of the results.
constexpr double kTolerance = 6 * 0x1p-11;

// The largest error over the root mean square of `expected`; NaN if any value is.
double WorstError(const std::vector<float>& actual, const std::vector<float>& expected) {
  double worst = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double error = std::abs(double{actual.at(i)} - expected[i]);
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
    squares += double{expected[i]} * expected[i];
  }
  return worst / std::sqrt(squares / expected.size());
}

std::vector<float> Multiply(Backend& backend, const QuantMatrix& matrix,
                            const std::vector<float>& inputs) {
  const int tokens = std::ssize(inputs) / matrix.columns();
  DeviceData data(backend);
  const auto packed = Require(backend.Pack(matrix));
  const Weights* weights = packed.get();
  float* output = data.Put(std::vector<float>(tokens * matrix.rows()));
  ReserveAndRun(
      backend,
      LinearOp{
          .tokens = tokens, .input = data.Put(inputs), .weights = {&weights, 1}, .output = output});
  return data.Get(output, tokens * matrix.rows());
}

class CudaTest : public testing::Test {
 protected:
  void SetUp() override {
    auto created = CreateCudaBackend(0);
    if (!created.ok() && !GpuRequired()) GTEST_SKIP() << created.status().message();
    ASSERT_OK_AND_ASSIGN(gpu, std::move(created));
  }

  std::unique_ptr<Backend> gpu;
  std::unique_ptr<Backend> reference = CreateReferenceBackend();
};

// Otherwise the tests of large batches would pass on the fused kernel.
TEST_F(CudaTest, FindsCublas) {
  EXPECT_THAT(gpu->device().description, testing::Not(testing::HasSubstr("without cuBLASLt")));
}

TEST_F(CudaTest, AnIndexWithoutAGpuIsRefused) {
  for (const int index : {-1, 4096}) {
    EXPECT_THAT(CreateCudaBackend(index), IsError(absl::StatusCode::kInvalidArgument,
                                                  absl::StrFormat("there is no cuda:%d", index)));
  }
}

TEST_F(CudaTest, SizesPastTheLimitsAreRefused) {
  EXPECT_THAT(gpu->Pack(QuantMatrix(kInt4, 1, (1 << 21) + 1)),
              IsError(absl::StatusCode::kInvalidArgument, "got 1 x 2097153"));
  EXPECT_THAT(gpu->Reserve(std::array<Op, 1>{SampleOp{.rows = 1, .vocabulary = (1 << 23) + 1}}),
              IsError(absl::StatusCode::kInvalidArgument, "got 8388609"));
  const Weights wide(kInt4, 1, 1 << 20, 1);
  EXPECT_THAT(gpu->Reserve(std::array<Op, 1>{LinearOp{.tokens = 1 << 28, .weights = {&wide}}}),
              IsError(absl::StatusCode::kResourceExhausted, "MiB on the GPU"));
  EXPECT_OK(gpu->Finish());
}

TEST_F(CudaTest, TheFirstFailureComesOutOfEveryLaterWait) {
  const Buffer buffer = Require(gpu->Allocate(4));
  const int32_t value = 1;
  gpu->Upload(nullptr, &value, sizeof value);
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(gpu->Finish(), IsError(absl::StatusCode::kInternal, "copying to the GPU"));
    gpu->Upload(buffer.get(), &value, sizeof value);
  }
}

TEST_F(CudaTest, AnOldFenceCanBeWaitedForOnAnotherThread) {
  DeviceData data(*gpu);
  const Buffer staging = Require(gpu->AllocateStaging(4));
  gpu->Download(staging.get(), data.Put(std::vector{41}), 4);
  const Fence fence = gpu->Mark();
  for (int i = 0; i < 100; ++i) gpu->Mark();
  std::jthread([&] { EXPECT_OK(gpu->Wait(fence)); }).join();
  EXPECT_EQ(*As<int32_t>(staging), 41);
}

TEST_F(CudaTest, AGraphLastsUntilTheScratchMoves) {
  const LinearProblem problem(*gpu, {"", 9, 64, {{kInt4, 16}}});
  const std::array<Op, 1> ops = {problem.op()};
  EXPECT_TRUE(AsGpu(*gpu)->Capture(ops));
  const LinearProblem smaller(*gpu, {"", 2, 64, {{kInt4, 16}}});
  EXPECT_FALSE(AsGpu(*gpu)->Capture(ops));
  const LinearProblem larger(*gpu, {"", 9, 640, {{kInt4, 16}}});
  EXPECT_TRUE(AsGpu(*gpu)->Capture(ops));
}

// The columns are many steps long and split among blocks, and the rows fill several.
TEST_F(CudaTest, EveryTilingMatchesTheReferenceAndRepeatsExactly) {
  for (const int tokens : {1, 8, 9, 16, 17, 32, 33, 64, 65, 129}) {
    const QuantFormat format = tokens % 2 == 0 ? kInt4 : kInt8g64;
    const LinearCase spec{"", tokens, 1650, {{format, 100}, {format, 9}, {format, 41}}};
    LinearProblem problem(*gpu, spec);
    problem.Run();
    const std::vector<float> first = problem.Output();
    EXPECT_LT(WorstError(first, Solve<LinearProblem>(*reference, spec)), kTolerance) << tokens;
    problem.Run();
    EXPECT_EQ(problem.Output(), first) << tokens;
  }
}

// There are enough rows that no block shares its columns, so each refills all of its stages.
TEST_F(CudaTest, ThePipelineWrapsAround) {
  for (const LinearCase& spec :
       {LinearCase{"", 3, 3100, {{kInt4, 4096}}}, LinearCase{"", 12, 1600, {{kInt8g64, 8192}}},
        LinearCase{"", 1, 3100, {{kInt4, 4096}}}, LinearCase{"", 17, 1700, {{kInt4, 14848}}},
        LinearCase{
            "", 2, 2600, {{{Codec::kInt2, 16, ScaleType::kTwoLevel, Shift::kOffset}, 4096}}}}) {
    EXPECT_LT(WorstError(Solve<LinearProblem>(*gpu, spec), Solve<LinearProblem>(*reference, spec)),
              kTolerance)
        << spec.tokens;
  }
}

TEST_F(CudaTest, ATokenMayBeLongerThanABlockHolds) {
  const LinearCase spec{"", 2, 17001, {{kInt4, 20}}, NormKind::kLayer};
  EXPECT_LT(WorstError(Solve<LinearProblem>(*gpu, spec), Solve<LinearProblem>(*reference, spec)),
            kTolerance);
}

TEST_F(CudaTest, AnOutlierCostsOtherColumnsAndTokensNothing) {
  constexpr int kColumns = 128;
  QuantMatrix matrix = QuantMatrix::Random(kInt4, 48, kColumns, 0.1F, 1);
  for (int row = 0; row < matrix.rows(); ++row) matrix.SetCode(row, 5, 8);  // a weight of zero
  for (const int tokens : {3, 80}) {
    std::vector<float> inputs = RandomFloats(int64_t{tokens} * kColumns, 2);
    inputs[kColumns + 5] = 3e6;
    std::fill_n(inputs.end() - kColumns, kColumns, 0);
    EXPECT_LT(WorstError(Multiply(*gpu, matrix, inputs), Multiply(*reference, matrix, inputs)),
              kTolerance)
        << tokens;
  }
}

TEST_F(CudaTest, F32WeightsMayLieOutsideTheRangeOfF16) {
  for (const float deviation : {1e-12F, 1e9F}) {
    const QuantMatrix matrix = QuantMatrix::Random(kF32, 48, 100, deviation, 1);
    const std::vector<float> inputs = RandomFloats(300, 2);
    EXPECT_LT(WorstError(Multiply(*gpu, matrix, inputs), Multiply(*reference, matrix, inputs)),
              kTolerance)
        << deviation;
  }
}

TEST_F(CudaTest, ALargeMatrixIsPackedInPieces) {
  constexpr int kColumns = 4096;
  const QuantMatrix matrix = QuantMatrix::Random(kInt8g64, 8192 + 21, kColumns, 1, 1);
  const auto table = Require(gpu->Pack(matrix));
  DeviceData data(*gpu);
  float* output = data.Put(std::vector<float>(kColumns));
  std::vector<float> expected(kColumns);
  for (const int32_t row : {0, 8191, 8192, 8212}) {
    ReserveAndRun(*gpu, GatherRowsOp{table.get(), 1, data.Put(std::vector{row}), false, output});
    matrix.DecodeRow(row, expected);
    EXPECT_EQ(data.Get(output, kColumns), expected) << row;
  }
}

TEST_F(CudaTest, AttentionFindsTheTilesOfManySequences) {
  std::vector<RunCase> runs;
  runs.reserve(70);
  for (int i = 0; i < 70; ++i) runs.push_back({i % 23, i % 9 == 0 ? 7 : 1});
  for (const int head_size : {40, 160}) {
    const AttentionCase spec{"", {6, 2, head_size}, runs};
    const std::vector<float> expected = Solve<AttentionProblem>(*reference, spec);
    // As in the shared suite: values are at most 1, and scores double the error of a rounding.
    EXPECT_THAT(Solve<AttentionProblem>(*gpu, spec),
                testing::Pointwise(testing::FloatNear(kTolerance), expected));
  }
}

TEST_F(CudaTest, KeysAndValuesBeyondF16Saturate) {
  const AttentionShape shape{1, 1, 8};
  AttentionProblem problem(*gpu, {"", shape, {{0, 1}}});
  const std::vector<float> huge(shape.qkv_width(), -1e6);
  gpu->Upload(problem.op().qkv, huge.data(), std::ssize(huge) * 4);
  problem.Run();
  EXPECT_THAT(problem.Output(), testing::Each(-65504));
}

TEST_F(CudaTest, SamplesABatchThatTakesSeveralLaunches) {
  const SampleCase spec{"", 300, 90, {1.3F, 0.5F, 0.4F, 0.9F, 20, 0.8F}};
  const std::vector<SampleResult> actual = Solve<SampleProblem>(*gpu, spec);
  const std::vector<SampleResult> expected = Solve<SampleProblem>(*reference, spec);
  for (int row = 0; row < spec.rows; ++row)
    EXPECT_EQ(actual[row].token, expected[row].token) << row;
}

TEST_F(CudaTest, DecodeAttentionCutsALongContextInAFullBatch) {
  std::vector<RunCase> runs(140, {3, 1});
  runs[7] = {1100, 1};
  const AttentionCase spec{"", {2, 2, 8}, runs};
  EXPECT_THAT(Solve<AttentionProblem>(*gpu, spec),
              testing::Pointwise(testing::FloatNear(kTolerance),
                                 Solve<AttentionProblem>(*reference, spec)));
}

TEST_F(CudaTest, DeterministicAttentionMatchesTheReference) {
  const auto deterministic = Require(CreateCudaBackend(0, {{.deterministic = true}}));
  for (const int window : {0, 170}) {
    const AttentionCase spec{
        .shape = {4, 2, 32}, .runs = {{300, 1}, {0, 5}, {190, 20}}, .window = window};
    EXPECT_THAT(Solve<AttentionProblem>(*deterministic, spec),
                testing::Pointwise(testing::FloatNear(kTolerance),
                                   Solve<AttentionProblem>(*reference, spec)));
  }
}

TEST_F(CudaTest, FiltersAVocabularyOfQwensSize) {
  const SampleCase spec{"", 3, 151936, {.top_k = 200, .top_p = 0.95F, .min_p = 0.01F}};
  const std::vector<SampleResult> actual = Solve<SampleProblem>(*gpu, spec);
  const std::vector<SampleResult> expected = Solve<SampleProblem>(*reference, spec);
  for (int row = 0; row < spec.rows; ++row)
    EXPECT_EQ(actual[row].token, expected[row].token) << row;
}

TEST_F(CudaTest, ThePortableKernelsMatchTheReference) {
  CheckLinearCases(*Require(CreateCudaBackend(0, {{.portable = true}})), Arithmetic::k16Bit, 17);
}

TEST_F(CudaTest, CublasMatchesTheReference) {
  CheckLinearCases(*Require(CreateCudaBackend(0, {.forced = kCublas})), Arithmetic::k16Bit, 70);
}

TEST_F(CudaTest, CublasWorksInTheSmallestSlices) {
  CheckLinearCases(*Require(CreateCudaBackend(0, {.forced = kCublas, .slice_bytes = 1})),
                   Arithmetic::k16Bit, 70);
}

TEST_F(CudaTest, CublasMultipliesInEightBits) {
  for (const auto& [type, arithmetic] :
       {std::pair{GemmType::kInt8, Arithmetic::kInt8}, {GemmType::kFp8, Arithmetic::kFp8}}) {
    const auto backend = CreateCudaBackend(0, {.gpu = {.activations = type}, .forced = kCublas});
    if (type == GemmType::kFp8 && absl::IsFailedPrecondition(backend.status())) continue;
    ASSERT_OK(backend);
    CheckLinearCases(**backend, arithmetic, 70);
  }
}

TEST_F(CudaTest, TheLargestBatchesWorkWithCublasAndWithout) {
  const LinearCase spec{"", 1030, 70, {{{Codec::kInt5, 32}, 40}}};
  for (const bool use_cublas : {false, true}) {
    EXPECT_LT(
        WorstError(
            Solve<LinearProblem>(
                *Require(CreateCudaBackend(0, {{.fast_paths = {.cublaslt = use_cublas}}})), spec),
            Solve<LinearProblem>(*reference, spec)),
        kTolerance);
  }
}

TEST_F(CudaTest, DeterministicKernelsMatchTheReference) {
  CheckLinearCases(*Require(CreateCudaBackend(0, {{.deterministic = true}})), Arithmetic::k16Bit);
}

TEST_F(CudaTest, Int8ActivationsMatchTheReference) {
  for (const bool portable : {false, true}) {
    const GpuOptions options{.activations = GemmType::kInt8, .portable = portable};
    CheckLinearCases(*Require(CreateCudaBackend(0, {options})), Arithmetic::kInt8, 17);
  }
}

TEST_F(CudaTest, Fp8ActivationsMatchTheReferenceOrAreRefused) {
  for (const bool portable : {false, true}) {
    const auto backend =
        CreateCudaBackend(0, {{.activations = GemmType::kFp8, .portable = portable}});
    if (absl::StrContains(gpu->device().description, "sm_80") ||
        absl::StrContains(gpu->device().description, "sm_86")) {
      EXPECT_THAT(backend, IsError(absl::StatusCode::kFailedPrecondition, "sm_89 or newer"));
    } else if (backend.ok() || !absl::StrContains(gpu->device().description, "sm_89")) {
      // A build with no code for sm_89 refuses it there too.
      ASSERT_OK(backend);
      CheckLinearCases(**backend, Arithmetic::kFp8, 17);
    }
  }
}

// Every weight and input is the largest of its row, so FP8 holds it exactly, and so only the sums
// round. This is a test of their width only on a real GPU, or with PTXSIM_FP8_SUMS=1.
TEST_F(CudaTest, Fp8ProductsAreSummedInFloat) {
  constexpr int kColumns = 14336;
  constexpr int kTokens = 17;
  QuantMatrix matrix = QuantMatrix::Random({Codec::kFp8, kWholeRow}, 1, kColumns, 1, 1);
  for (int column = 0; column < kColumns; ++column) matrix.SetCode(0, column, 0x7E);
  std::vector<float> row(kColumns);
  matrix.DecodeRow(0, row);
  const float exact = row[0] * kColumns;
  for (const bool portable : {false, true}) {
    const auto backend =
        CreateCudaBackend(0, {{.activations = GemmType::kFp8, .portable = portable}});
    if (absl::IsFailedPrecondition(backend.status())) continue;  // there is no code for sm_89
    ASSERT_OK(backend);
    EXPECT_THAT(Multiply(**backend, matrix, std::vector<float>(int64_t{kTokens} * kColumns, 1)),
                testing::Each(testing::FloatNear(exact, std::abs(exact) * 0x1p-10F)));
  }
}

// The inputs are integers, with 127 in every token, so only the outputs are rounded. Weights in
// groups are rounded again, which shows that 8 bits are used at all.
TEST_F(CudaTest, Int8WithOneScaleForARowIsMultipliedExactly) {
  const auto bytes = Require(CreateCudaBackend(0, {{.activations = GemmType::kInt8}}));
  const auto error = [&](QuantFormat format) {
    const LinearCase spec{"", 70, 1000, {{format, 50}}};
    return WorstError(Solve<LinearProblem>(*bytes, spec), Solve<LinearProblem>(*reference, spec));
  };
  EXPECT_LT(error({Codec::kInt8, kWholeRow}), 0x1p-20);
  EXPECT_GT(error(kInt8g64), kTolerance);
}

// A long context is cut into parts, and a short one beside it is not.
TEST_F(CudaTest, DecodeAttentionMatchesTheReference) {
  for (const KvType type : {KvType::kF16, KvType::kInt8}) {
    for (const AttentionShape& shape :
         {AttentionShape{8, 2, 128, type}, {16, 1, 72, type}, {2, 2, 256, type}}) {
      AttentionCase spec{"", shape, {{400, 1}, {0, 1}, {15, 1}, {128, 1}}, true, true};
      spec.window = shape.heads == 16 ? 300 : 0;
      AttentionProblem problem(*gpu, spec);
      problem.Run();
      EXPECT_THAT(problem.Output(), testing::Pointwise(testing::FloatNear(kTolerance),
                                                       Solve<AttentionProblem>(*reference, spec)))
          << shape.head_size;
    }
  }
}

// Packing it is slow under a simulator. gpu-check runs it on a real GPU.
TEST_F(CudaTest, DISABLED_DequantizesFromAHugeStack) { CheckHugeStack(*gpu); }

}  // namespace
}  // namespace bitsift
