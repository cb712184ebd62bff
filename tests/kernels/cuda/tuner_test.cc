// The tuner, with made-up timings. It needs no GPU.

#include "kernels/cuda/runtime/tuner.h"

#include <fstream>
#include <set>

#include "absl/time/clock.h"
#include "base/files.h"
#include "kernels/random.h"
#include "tests/kernels/device_data.h"
#include "tests/testing.h"

namespace bitsift::gpu {
namespace {

class TunerTest : public testing::Test {
 protected:
  absl::StatusOr<size_t> Choose(Tuner& tuner, const std::string& name = "case") {
    const auto time = [&](size_t index) -> absl::StatusOr<absl::Duration> {
      ++timings;
      absl::SleepFor(delay);
      if (unlaunchable.contains(index)) return absl::InternalError("no launch");
      return absl::Microseconds(microseconds[index]);
    };
    const auto check = [&](size_t index) {
      return wrong.contains(index) ? absl::FailedPreconditionError("wrong " + names[index])
                                   : absl::OkStatus();
    };
    return tuner.Choose(name, names, {time, check, is_small_batch});
  }

  // As one start of the program does.
  size_t Start() {
    Tuner tuner(file, absl::Seconds(20));
    timings = 0;
    const size_t chosen = Require(Choose(tuner));
    saving = tuner.Save();
    return chosen;
  }

  const TempFolder folder;
  std::filesystem::path file = folder.path() / "plans/gpu.tsv";
  std::vector<std::string> names = {"built-in", "second", "fastest", "slowest"};
  std::vector<int> microseconds = {30, 20, 10, 40};
  std::set<size_t> wrong;
  std::set<size_t> unlaunchable;
  absl::Duration delay;
  bool is_small_batch = false;
  int timings = 0;
  absl::Status saving;
};

TEST_F(TunerTest, PicksTheFastestAndKeepsIt) {
  EXPECT_EQ(Start(), 2);
  EXPECT_EQ(timings, 4);
  EXPECT_OK(saving);
  microseconds[3] = 1;
  EXPECT_EQ(Start(), 2);
  EXPECT_EQ(timings, 0);
}

TEST_F(TunerTest, PicksTheFastestThatWorksWhateverFails) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    wrong.clear();
    unlaunchable.clear();
    std::optional<size_t> expected;
    for (size_t i = 0; i < names.size(); ++i) {
      microseconds[i] = static_cast<int>(RandomBits(seed, i) % 5);
      const uint64_t fate = RandomBits(~seed, i) % 4;
      if (fate == 0) wrong.insert(i);
      if (fate == 1) unlaunchable.insert(i);
      if (fate > 1 && (!expected || microseconds[i] < microseconds[*expected])) expected = i;
    }
    Tuner tuner({}, absl::Seconds(20));
    const absl::StatusOr<size_t> chosen = Choose(tuner);
    EXPECT_EQ(chosen.ok() ? std::optional(*chosen) : std::nullopt, expected) << seed;
  }
}

TEST_F(TunerTest, KeepsTheBuiltInChoiceUnlessAnotherIsClearlyFaster) {
  Tuner tuner({}, absl::Seconds(20));
  microseconds = {100, 99, 98, 200};
  EXPECT_EQ(Require(Choose(tuner)), 0);
  microseconds[2] = 96;
  EXPECT_EQ(Require(Choose(tuner, "another")), 2);
}

TEST_F(TunerTest, LargeBatchesLeaveTimeForSmallOnes) {
  Tuner tuner({}, absl::Seconds(4));
  delay = absl::Seconds(2);
  EXPECT_EQ(Require(Choose(tuner)), 0);
  delay = absl::ZeroDuration();
  is_small_batch = true;
  EXPECT_EQ(Require(Choose(tuner, "another")), 2);
  EXPECT_THAT(tuner.TakeTunings(),
              testing::ElementsAre(testing::Field(&Tuning::is_postponed, true),
                                   testing::Field(&Tuning::is_postponed, false)));
}

TEST_F(TunerTest, AChoiceOnFileThatFailsIsReplaced) {
  EXPECT_EQ(Start(), 2);
  wrong = {2};
  EXPECT_EQ(Start(), 1);
  wrong.clear();
  EXPECT_EQ(Start(), 1);
}

TEST_F(TunerTest, ReportsEachCandidate) {
  Tuner tuner({}, absl::Seconds(20));
  wrong = {2};
  ASSERT_OK(Choose(tuner));
  const Tuning tuning = tuner.TakeTunings().at(0);
  EXPECT_EQ(tuning.chosen, "second");
  EXPECT_EQ(tuning.candidates.at(3).time, absl::Microseconds(40));
  EXPECT_THAT(tuning.candidates.at(2).failure,
              IsError(absl::StatusCode::kFailedPrecondition, "wrong fastest"));
}

TEST_F(TunerTest, WithNoTimeLeftTakesTheFirstThatPassesAndLeavesTheCaseForTheNextStart) {
  Tuner tuner(file, absl::Milliseconds(1));
  delay = absl::Milliseconds(2);
  EXPECT_EQ(Require(Choose(tuner)), 0);
  wrong = {0};
  EXPECT_EQ(Require(Choose(tuner, "another")), 1);
  EXPECT_EQ(timings, 1);
  EXPECT_OK(tuner.Save());
  EXPECT_EQ(Start(), 2);
}

TEST_F(TunerTest, KeepsTheCasesOfAnotherModelThatStartsAtTheSameTime) {
  Tuner other(file, absl::Seconds(20));
  ASSERT_OK(Choose(other, "another"));
  Start();
  ASSERT_OK(other.Save());
  EXPECT_EQ(Require(ReadFile(file)), "another\tfastest\ncase\tfastest\n");
}

TEST_F(TunerTest, SurvivesADamagedFileAndMendsIt) {
  Start();
  const std::string whole = Require(ReadFile(file));
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::string damaged = whole.substr(0, RandomBits(seed, 0) % (whole.size() + 1));
    damaged.resize(damaged.size() + seed % 3 * 40);
    for (uint64_t i = 1; i <= seed % 7 && !damaged.empty(); ++i)
      damaged[RandomBits(seed, i) % damaged.size()] = static_cast<char>(RandomBits(~seed, i));
    std::ofstream(file) << damaged;
    EXPECT_EQ(Start(), 2) << seed;
    EXPECT_EQ(Start(), 2) << seed;
    EXPECT_EQ(timings, 0) << seed;
  }
}

TEST_F(TunerTest, DropsLinesThatAreNotText) {
  Start();
  std::ofstream(file) << "\xEF\xBB\xBF"
                         "case\tsecond\ncase\tsecond\r\n\x01\t\xFF\n";
  EXPECT_EQ(Start(), 2);
  EXPECT_EQ(Require(ReadFile(file)), "case\tfastest\n");
}

// Permissions would not stop root.
TEST_F(TunerTest, SurvivesAFolderThatCannotBeWritten) {
  folder.Write("taken", "");
  std::filesystem::create_directories(folder.path() / "folder/full");
  for (const std::filesystem::path& place :
       {folder.path() / "taken/gpu.tsv", folder.path() / "folder", {"/proc/gpu.tsv"}}) {
    file = place;
    EXPECT_EQ(Start(), 2);
    EXPECT_THAT(saving, IsError(absl::StatusCode::kUnavailable, "cannot write " + file.string()));
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
}

}  // namespace
}  // namespace bitsift::gpu
