// The paths that only the CUDA back end has for the operations that keep a state.

#include <cstdlib>

#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/gpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/recurrent/state_problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

class CudaStateTest : public testing::Test {
 protected:
  void SetUp() override {
    auto created = CreateCudaBackend(0);
    if (!created.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr)
      GTEST_SKIP() << created.status().message();
    ASSERT_OK_AND_ASSIGN(gpu, std::move(created));
  }

  template <typename Problem>
  void ExpectTheReferencesOutputs(const typename Problem::Case& spec) {
    EXPECT_THAT(Solve<Problem>(*gpu, spec),
                testing::Pointwise(testing::FloatNear(1e-5F), Solve<Problem>(*reference, spec)))
        << spec.name;
  }

  std::unique_ptr<Backend> gpu;
  std::unique_ptr<Backend> reference = CreateReferenceBackend();
};

// A warp looks at 32 runs at a time, and the convolution's tiles start anywhere among the tokens.
TEST_F(CudaStateTest, LongRunsAreFoundAmongManyShortOnes) {
  std::vector<StateRun> runs(70, {0, 0, 1, kNoSlot, kNoSlot});
  for (int i = 0; i < std::ssize(runs); ++i) runs[i].text = i;
  for (const auto& [sequence, length] : {std::pair{0, 16}, {5, 17}, {31, 2}, {32, 33}, {69, 49}})
    runs[sequence].length = length;
  ExpectTheReferencesOutputs<ConvProblem>({.shape = {8, 4}, .runs = runs});
  ExpectTheReferencesOutputs<RecurrenceProblem>({.shape = {1, 1, 8, 8}, .runs = runs});
}

// The second step has the launches of the first, and finds its position and pages on the device.
TEST_F(CudaStateTest, AGraphFollowsThePositionsAndThePages) {
  const auto check = [&]<typename Problem>(const typename Problem::Case& spec) {
    Problem actual(*gpu, spec);
    const auto captured = actual.op();
    gpu->Replay(std::array<Op, 1>{captured});
    actual.SetStep({{0, 0, 1, 0, 1}});
    DeviceData data(*gpu);
    const std::vector<int32_t> pages = data.Get(actual.op().batch.pages, 2 * captured.state.pages);
    const int32_t position = 1;
    gpu->Upload(const_cast<int32_t*>(captured.batch.pages), pages.data(), 4 * std::ssize(pages));
    gpu->Upload(const_cast<int32_t*>(captured.batch.positions), &position, sizeof(position));
    EXPECT_FALSE(AsGpu(*gpu)->Capture(std::array<Op, 1>{captured}));
    gpu->Replay(std::array<Op, 1>{captured});
    EXPECT_THAT(actual.pool().Range(1), testing::Contains(testing::Not(testing::IsNan())));

    // The same inputs again, at position 1.
    Problem expected(*reference, spec);
    expected.Run();
    *const_cast<int32_t*>(expected.op().batch.positions) = position;
    expected.Run();
    EXPECT_THAT(data.Get(captured.output, std::ssize(expected.Output())),
                testing::Pointwise(testing::FloatNear(1e-5F), expected.Output()));
  };
  const std::vector<StateRun> first = {{0, 0, 1, 0, 0}};
  check.operator()<ConvProblem>({.shape = {8, 4}, .pool = {2}, .runs = first});
  check.operator()<RecurrenceProblem>({.shape = {1, 1, 8, 8}, .pool = {2}, .runs = first});
}

TEST_F(CudaStateTest, CheckedOperationsPassAndStillRun) {
  for (const std::vector<StateRun>& runs :
       {std::vector<StateRun>{{0, 0, 1, 0, 0}}, {{0, 0, 18, 0, 0}, {1, 0, 1, 1, 1}}}) {
    AsGpu(*gpu)->SetChecks({.operations = true});
    ExpectTheReferencesOutputs<ConvProblem>(
        {"conv", {72, 3}, true, true, Activation::kSilu, 1, {2}, runs});
    for (const RecurrenceRule rule : {RecurrenceRule::kDelta, RecurrenceRule::kMamba2})
      ExpectTheReferencesOutputs<RecurrenceProblem>({"", {4, 2, 24, 24}, rule, true, {2}, runs});
  }
}

TEST_F(CudaStateTest, CheckedGatesPassAndRunOnce) {
  AsGpu(*gpu)->SetChecks({.operations = true});
  DeviceData data(*gpu);
  float* values = data.Put(std::vector(32, 1.0F));
  const float* gates = data.Put(std::vector(35, 30.0F));
  gpu->Run(GatedNormOp{2, 16, 8, values, gates, 19, false, {NormKind::kRms, 0, gates}, true});
  gpu->Run(GateOp{2, 16, values, gates + 34, 0, 16});
  EXPECT_THAT(data.Get(values, 32), testing::Each(testing::FloatNear(30 * 30 * 30, 0.1F)));
}

}  // namespace
}  // namespace bitsift
