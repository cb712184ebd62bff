// The parts of speculation that need no scheduler.
#include "server/engine/draft/draft.h"

#include <cmath>
#include <numeric>

#include "kernels/random.h"
#include "server/engine/draft/step_costs.h"
#include "tests/server/engine/scheduler_rig.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

Tokens Counting(int first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// As a reply comes: a token at a time.
std::optional<NgramMatch> MatchAfter(const Tokens& prompt, const Tokens& reply) {
  const Tokens text = Join(prompt, reply);
  NgramIndex index;
  for (size_t size = prompt.size(); size <= text.size(); ++size)
    index.Update(std::span(text).first(size));
  return index.Find(text);
}

TEST(NgramTest, ALongerMatchBeatsALaterOne) {
  const std::optional<NgramMatch> match = MatchAfter({1, 2, 3, 4, 50, 9, 3, 4, 60}, {1, 2, 3, 4});
  ASSERT_TRUE(match);
  EXPECT_EQ(match->next, 4);
  EXPECT_EQ(match->length, 4);
  EXPECT_FALSE(MatchAfter({1, 2, 3}, {4}));
}

TEST(NgramTest, ACopyIsTakenUpAgainAfterAnEdit) {
  // The prompt's end has every token again, in another order.
  const Tokens file = Counting(0, 100);
  const Tokens prompt = Join(file, Tokens(file.rbegin(), file.rend()));
  const std::vector<Tokens> edits = {{500, 21}, {500, 501, 502, 20}, {35}};
  for (const Tokens& edit : edits) {
    const std::optional<NgramMatch> match = MatchAfter(prompt, Join(Counting(0, 20), edit));
    ASSERT_TRUE(match);
    EXPECT_EQ(match->next, edit.back() + 1);
    EXPECT_TRUE(match->resumes_copy);
  }
}

TEST(NgramTest, AReplacementIsMadeAgainUntilTheReplyStopsMakingIt) {
  Tokens file = Counting(0, 60);
  file[15] = file[25] = file[35] = file[45] = 700;
  Tokens reply = file;
  reply[15] = reply[25] = 800;
  const auto guess_at = [&](int index) {
    return MatchAfter(file, Tokens(reply.begin(), reply.begin() + index)).value().token;
  };
  EXPECT_EQ(guess_at(15), 700);
  EXPECT_EQ(guess_at(25), 800);
  EXPECT_EQ(guess_at(26), 26);
  EXPECT_EQ(guess_at(35), 800);
  EXPECT_EQ(guess_at(45), 700);
}

TEST(NgramTest, ATextHasAMatchJustIfItsLastTokenCameBefore) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Tokens text = {0};
    NgramIndex index;
    for (int i = 0; i < 300; ++i) {
      text.push_back(RepeatingToken(text, seed));
      index.Update(text);
      const std::optional<NgramMatch> match = index.Find(text);
      ASSERT_EQ(match.has_value(), std::count(text.begin(), text.end() - 1, text.back()) > 0);
      if (!match) continue;
      ASSERT_LT(match->next, text.size());
      EXPECT_TRUE(match->length > 0 && match->length <= match->next);
    }
  }
}

TEST(DraftTest, GuessesThatNoStepVerifiedStillTeachTheirRate) {
  const auto first_chance = [](const Tokens& reply) {
    Draft draft(/*uses_ngrams=*/true);
    Tokens text = Counting(0, 100);
    double chance = 0;
    for (const int32_t token : reply) {
      text.push_back(token);
      draft.Begin(text, 4, nullptr);
      draft.AddFreeGuesses(0, 0);
      chance = draft.chances().front();
      draft.Cut(0);
    }
    return chance;
  };
  EXPECT_GT(first_chance(Counting(0, 90)), 0.98);
  Tokens backwards = Counting(0, 90);
  std::ranges::reverse(backwards);
  EXPECT_LT(first_chance(backwards), 0.02);
}

// Steps of mixed sizes, on a machine whose speed drifts threefold, with noise and long stalls.
StepCosts LearntFrom(const std::function<double(int)>& seconds) {
  StepCosts costs(/*is_gpu=*/false);
  for (int step = 0; step < 600; ++step) {
    const int tokens = 1 << RandomBits(1, step) % 5;
    const double noise = step % 37 == 0 ? 20 : 0.95 + 0.1 * RandomUnit(2, step);
    costs.Record(1, tokens, absl::Seconds(seconds(tokens) * noise * (1 + step / 300.0)));
  }
  return costs;
}

TEST(StepCostsTest, TheShapeIsLearntWhateverTheLevelDoes) {
  const std::vector<std::function<double(int)>> machines = {
      [](int /*tokens*/) { return 0.01; }, [](int tokens) { return 0.01 * tokens; },
      [](int tokens) { return 0.01 * std::max(tokens, 4); }};
  for (const auto& seconds : machines) {
    const StepCosts costs = LearntFrom(seconds);
    EXPECT_NEAR(costs.Seconds(1) / seconds(1), 3, 0.45);
    for (const int tokens : {2, 4, 8, 16}) {
      const double truth = seconds(tokens) / seconds(1);
      EXPECT_NEAR(costs.Seconds(tokens) / costs.Seconds(1), truth, 0.15 * truth) << tokens;
    }
  }
}

}  // namespace
}  // namespace bitsift::engine
