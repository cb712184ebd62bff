// The teams of blocks that sample on a GPU: neither their size nor their schedule changes a result.

#include <utility>
#include <vector>

#include "kernels/cuda/logits/patience.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/logits/logit_problems.h"
#include "tests/kernels/problems.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

// How a launch is made.
struct TeamSchedule {
  int multiprocessors;
  int patience;
};

// Teams of one, two and five blocks. Without patience, under a simulator, the first block to start
// takes every share; with a little, some blocks have several shares and some none.
constexpr TeamSchedule kTeamSchedules[] = {
    {1, gpu::sampling::kPatience}, {4, gpu::sampling::kPatience}, {100, 0}, {100, 10}, {100, 30}};

class GpuTeamsTest : public GpuFixture {
 protected:
  // Runs it twice, since a launch must leave its counters ready for the next.
  template <typename T, typename Result>
  static void RunAs(TeamSchedule schedule, const T& op, std::span<Result> results) {
    gpu::Device device;
    device.queue.multiprocessors = schedule.multiprocessors;
    ScratchSizes sizes;
    gpu::Plan(device, op, sizes);
    Require(device.scratch.Grow(sizes, gpu::AllocateOnDevice));
    for (const std::span<std::byte> counters : device.scratch.Counters())
      cudaMemset(counters.data(), 0, counters.size());
    for (int run = 0; run < 2; ++run) {
      cudaMemset(results.data(), 0xFF, results.size_bytes());
      gpu::sampling::RunWithPatience(device, op, schedule.patience);
    }
    Require(device.status);
    Require(gpu::CudaStatus(cudaDeviceSynchronize(), "sampling"));
  }
};

// Gives every row other settings, and so other passes.
void MixRequests(Backend& backend, const SampleOp& op) {
  const std::vector<SampleRequest> requests = {
      {.settings = {.temperature = 0}, .want_logprob = true},
      {.settings = {.repetition_penalty = 0.2F, .temperature = 0}, .want_logprob = true},
      {.settings = {.seed = 1}, .want_logprob = true},
      {.forced_token = 9000, .want_logprob = true},
      {.settings = {.top_p = 0.9F, .seed = 2}},
      {.settings = {0.2F, 0.5F, 0.1F, 2, 3000, 0.9F, 1e-4F, 3}, .want_logprob = true},
  };
  ASSERT_EQ(std::ssize(requests), op.rows);
  backend.Upload(const_cast<SampleRequest*>(op.requests), requests.data(),
                 std::span(requests).size_bytes());
  Require(backend.Finish());
}

TEST_F(GpuTeamsTest, SamplesHaveTheSameBitsWithAnyTeam) {
  const SampleCase spec{.rows = 6, .vocabulary = 9001, .shape = LogitShape::kBell};
  const auto reference = CreateReferenceBackend();
  SampleProblem expected(*reference, spec);
  SampleProblem problem(*backend, spec);
  MixRequests(*reference, expected.op());
  MixRequests(*backend, problem.op());
  expected.Run();
  problem.Run();
  const std::vector<SampleResult> usual = problem.Output();
  for (int row = 0; row < spec.rows; ++row) {
    EXPECT_EQ(usual[row].token, expected.Output()[row].token) << row;
    EXPECT_NEAR(usual[row].logprob, expected.Output()[row].logprob, 4 * 0x1p-18) << row;
  }
  for (const TeamSchedule schedule : kTeamSchedules) {
    SCOPED_TRACE(testing::Message() << schedule.multiprocessors << ", " << schedule.patience);
    RunAs(schedule, problem.op(), std::span(problem.op().results, spec.rows));
    const std::vector<SampleResult> results = problem.Output();
    for (int row = 0; row < spec.rows; ++row) {
      EXPECT_EQ(results[row].token, usual[row].token) << row;
      EXPECT_EQ(results[row].logprob, usual[row].logprob) << row;
    }
  }
}

TEST_F(GpuTeamsTest, ShortlistsAreTheSameWithAnyTeam) {
  constexpr int kRows = 6;
  constexpr int kCount = 300;
  const SampleCase spec{"", kRows, 9001, {.top_k = kCount}, false, true, false, LogitShape::kBell};
  const std::vector<int32_t> expected = Solve<ShortlistProblem>(*CreateReferenceBackend(), spec);
  const ShortlistProblem problem(*backend, spec);
  for (const TeamSchedule schedule : kTeamSchedules) {
    RunAs(schedule, problem.op(), std::span(problem.op().ids, size_t{kRows} * kCount));
    EXPECT_EQ(problem.Output(), expected) << schedule.multiprocessors << ", " << schedule.patience;
  }
}

// The summaries of such a row take a thread more than one batch of loads.
TEST_F(GpuTeamsTest, FiltersAVocabularyOfGemmasSize) {
  const SampleCase spec{"", 1, 262144, {.top_k = 64, .top_p = 0.95F}};
  const SampleResult actual = Solve<SampleProblem>(*backend, spec)[0];
  const SampleResult expected = Solve<SampleProblem>(*CreateReferenceBackend(), spec)[0];
  EXPECT_EQ(actual.token, expected.token);
  EXPECT_NEAR(actual.logprob, expected.logprob, 4 * 0x1p-18);
}

}  // namespace
}  // namespace bitsift
