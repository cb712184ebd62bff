// More tests of every back end: the causal convolution and the recurrences.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "tests/kernels/recurrent/state_problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

using StateSteps = std::vector<std::vector<StateRun>>;

constexpr StateRun kPaddingRun = {9, 0, 1, kNoSlot, kNoSlot};

// The outputs of all the steps, one after another.
std::vector<float> RunStateSteps(auto& problem, const StateSteps& steps) {
  std::vector<float> outputs;
  for (const std::vector<StateRun>& runs : steps) {
    problem.SetStep(runs);
    problem.Run();
    const std::vector<float> output = problem.Output();
    outputs.insert(outputs.end(), output.begin(), output.end());
  }
  return outputs;
}

// Calls check.operator()<Problem>(spec) for every case, with this many slots.
void ForEachStateCase(int slots, const auto& check) {
  const auto each = [&]<typename Problem>(std::vector<typename Problem::Case> cases) {
    for (auto& spec : cases) {
      SCOPED_TRACE(spec.name);
      spec.pool.slots = slots;
      check.template operator()<Problem>(spec);
    }
  };
  each.template operator()<ConvProblem>(ConvCases());
  each.template operator()<RecurrenceProblem>(RecurrenceCases());
}

// An output is a sum over a few hundred keys at most, of a state that has been rounded at each of a
// few dozen tokens. The roundings are independent, and relative to the largest outputs.
testing::AssertionResult NearInFloat32(const std::vector<float>& actual,
                                       const std::vector<float>& expected) {
  const double largest =
      std::abs(std::ranges::max(expected, {}, [](float x) { return std::abs(x); }));
  return AllNear(actual, expected, [&](size_t) { return 16 * 0x1p-24 * largest; });
}

bool HaveTheSameBits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

bool AreAllNan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

}  // namespace

TEST_P(BackendTest, StatesMatchTheReferenceOverSeveralSteps) {
  const StateSteps steps = {
      {{0, 0, 35, 0, 0}, {1, 0, 1, 1, 1}, {2, 0, 2, kNoSlot, 2}},
      {{1, 1, 1, 1, 1}, {0, 35, 1, 0, 0}, {2, 2, 1, 2, 2}, kPaddingRun},
      {{2, 3, 17, 2, 2}, {0, 36, 2, 0, kNoSlot}, {3, 0, 3, 1, 1}},  // a new text in a used slot
      {{3, 3, 1, 1, 1}, {0, 36, 1, 0, 0}, {2, 20, 1, 2, 2}}};
  ForEachStateCase(4, [&]<typename Problem>(const auto& spec) {
    Problem actual(*backend, spec);
    Problem expected(*reference, spec);
    EXPECT_TRUE(NearInFloat32(RunStateSteps(actual, steps), RunStateSteps(expected, steps)));
    EXPECT_TRUE(AreAllNan(actual.pool().Range(3)));
    EXPECT_TRUE(AreAllNan(actual.pool().Rest()));
  });
}

TEST_P(BackendTest, SequencesGoOnFromASnapshotAndLeaveIt) {
  const StateSteps steps = {{{0, 5, 1, 0, 1}, {1, 5, 1, 0, 2}},
                            {{2, 5, 18, 0, 3}, {0, 6, 2, 1, 1}, {1, 6, 1, 2, 2}},
                            {{2, 23, 1, 3, 3}, {0, 8, 1, 1, 1}}};
  ForEachStateCase(4, [&]<typename Problem>(const auto& spec) {
    Problem actual(*backend, spec);
    Problem expected(*reference, spec);
    for (Problem* problem : {&actual, &expected}) RunStateSteps(*problem, {{{0, 0, 5, 0, 0}}});
    const std::vector<float> snapshot = actual.pool().Range(0);
    EXPECT_TRUE(NearInFloat32(RunStateSteps(actual, steps), RunStateSteps(expected, steps)));
    EXPECT_TRUE(HaveTheSameBits(actual.pool().Range(0), snapshot));
  });
}

TEST_P(BackendTest, WholePromptsNeedNoPagesForTheirStates) {
  const StateSteps steps = {{{0, 0, 19, kNoSlot, kNoSlot}, {1, 0, 3, kNoSlot, kNoSlot}},
                            {kPaddingRun}};
  ForEachStateCase(0, [&]<typename Problem>(const auto& spec) {
    Problem actual(*backend, spec);
    Problem expected(*reference, spec);
    EXPECT_TRUE(NearInFloat32(RunStateSteps(actual, steps), RunStateSteps(expected, steps)));
  });
}

TEST_P(BackendTest, StatesDoNotDependOnTheBatchOrOnHowAPromptIsCut) {
  constexpr int kLength = 41;
  ForEachStateCase(2, [&]<typename Problem>(const auto& spec) {
    Problem problem(*backend, spec);
    const std::vector<float> whole = RunStateSteps(problem, {{{0, 0, kLength, 0, 0}}});
    const size_t width = whole.size() / kLength;
    std::vector<float> cut;
    int position = 0;
    for (const int length : {1, 2, 1, 19, 1, 1, 16}) {
      std::vector<StateRun> runs = {{0, position, length, 1, 1}};
      if (position % 2 == 1) runs.resize(3, {1, 0, 2, kNoSlot, kNoSlot});
      const std::vector<float> output = RunStateSteps(problem, {runs});
      cut.insert(cut.end(), output.begin(), output.begin() + length * width);
      position += length;
    }
    EXPECT_TRUE(HaveTheSameBits(cut, whole));
  });
}

TEST_P(BackendTest, AStateThatOnlyDecaysVanishesAndOnACpuIsNeverSubnormal) {
  const bool on_cpu = backend->device().shares_host_memory;
  constexpr std::array<float, 8> kNoKey = {};
  constexpr float kStep = 100;  // for a decay of about 1/6
  for (const RecurrenceRule rule : {RecurrenceRule::kDelta, RecurrenceRule::kMamba2}) {
    RecurrenceProblem problem(*backend, {"", {1, 1, 8, 16}, rule, false, {.slots = 1}});
    RunStateSteps(problem, {{{0, 0, 3, 0, 0}}});
    problem.SetStep({{0, 3, 1, 0, 0}});
    backend->Upload(problem.op().keys, kNoKey.data(), sizeof(kNoKey));
    backend->Upload(const_cast<float*>(problem.op().steps), &kStep, sizeof(kStep));
    ASSERT_OK(backend->Finish());
    for (int step = 0; step < 100; ++step) {
      problem.Run();
      for (const float value : problem.pool().Range(0))
        ASSERT_FALSE(on_cpu && std::fpclassify(value) == FP_SUBNORMAL) << step;
    }
    EXPECT_THAT(problem.pool().Range(0), testing::Each(testing::FloatNear(0, 1e-18F)));
  }
}

}  // namespace bitsift
