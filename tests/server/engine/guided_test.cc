// Replies that have a format.
#include <atomic>
#include <future>
#include <regex>
#include <thread>

#include "kernels/devices.h"
#include "server/engine/engine.h"
#include "server/engine/reply/guide.h"
#include "server/model/model.h"
#include "server/text/model_text.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

// Claims to be a device that runs behind the host, so that the engine plans a step ahead.
class PlannedAhead final : public model::StepRunner {
 public:
  explicit PlannedAhead(model::Model& model) : model_(model), limits_(model.limits()) {
    limits_.asynchronous = true;
  }

  const model::StepLimits& limits() const override { return limits_; }
  void Submit(const model::StepPlan& plan) override { model_.Submit(plan); }
  absl::StatusOr<std::span<const model::RunResult>> Collect() override { return model_.Collect(); }

 private:
  model::Model& model_;
  model::StepLimits limits_;
};

TEST(GuidedTest, TenantsShareNoMask) {
  const text::ModelText text = text::ModelText::Load(FixturePath("text/tiny")).value();
  const text::OutputFormat format = text::MatchingRegex{"yes|no"};
  const text::ReplyRules rules = text::ReplyRules::Create(format).value();
  std::atomic<int> built = 0;
  {
    Guides guides(&text, text.tokenizer().size(), [&built] { ++built; });
    for (const uint8_t tenant : {1, 1, 2, 1, 2}) {
      const std::shared_ptr<Guide> guide = guides.Start(
          *guides.Compile(rules, Tenant{tenant}, /*account=*/0).value(), /*drops_space=*/false);
      while (guide->mask() == nullptr) std::this_thread::yield();
    }
  }
  EXPECT_EQ(built, 2);
}

TEST(GuidedTest, OneAccountsFormatsLeaveRoomForAnothers) {
  constexpr int64_t kMost = 8 << 20;
  FormatCache cache(kMost);
  const auto compile = [&cache](Account account, const std::string& pattern) {
    const text::OutputFormat format = text::MatchingRegex{pattern};
    return cache.Compile(text::ReplyRules::Create(format).value(), Tenant{}, account, nullptr);
  };
  const auto large = [](int i) { return std::to_string(i) + std::string(32000, 'a'); };
  const std::weak_ptr<const CompiledRules> small = compile(2, "yes|no").value();
  ASSERT_LT(cache.bytes(), kMost / 128);
  for (int i = 0; i < 100; ++i) ASSERT_OK(compile(1, large(i)));
  EXPECT_FALSE(small.expired());

  std::vector<std::shared_ptr<const CompiledRules>> in_use;
  auto next = compile(1, large(0));
  for (; next.ok() && in_use.size() < 100; next = compile(1, large(in_use.size())))
    in_use.push_back(*next);
  EXPECT_THAT(next, IsError(absl::StatusCode::kResourceExhausted, "too many large formats"));
  EXPECT_FALSE(small.expired());
  EXPECT_OK(compile(2, large(1000)));
  EXPECT_LE(cache.bytes(), kMost);
}

TEST(GuidedTest, EachChoiceFollowsTheFormatByItself) {
  const text::ModelText text = text::ModelText::Load(FixturePath("text/tiny")).value();
  const auto model = model::LoadModel(FixturePath("models/llama"),
                                      OpenDevice("cpu", 1).value().backend, {.context = 32})
                         .value();
  Engine engine(*model, &text);
  Request request = {
      .input = "a", .sampling = {.seed = 3}, .format = text::MatchingRegex{"[a-z]{6}"}};
  std::vector<Reply> choices =
      engine.SubmitChoices(request, engine.Check(request, 3).value(), 3).value();
  for (Reply& choice : choices) {
    const std::string reply = choice.WaitUntilFinished().text;
    EXPECT_THAT(reply, testing::MatchesRegex("[a-z]{6}"));
    EXPECT_EQ(reply, engine.Submit(request).value().WaitUntilFinished().text);
    ++*request.sampling.seed;
  }
}

TEST(GuidedTest, AFormatDoesNotStopPlanningAheadForOthers) {
  constexpr int kPlainTokens = 100;
  const text::ModelText text = text::ModelText::Load(FixturePath("text/tiny")).value();
  model::StepLimits limits = kFakeLimits;
  limits.asynchronous = true;
  FakeRunner runner(limits);
  std::promise<void> both_are_in;
  std::vector<int> steps_in_flight;
  runner.before_step = [&](int step) {
    if (step == 0) both_are_in.get_future().wait();
    if (step < kPlainTokens - 1) steps_in_flight.push_back(runner.steps_in_flight());
    return absl::OkStatus();
  };
  Engine engine(runner, &text);
  Reply plain =
      engine.Submit({.input = Tokens{9}, .max_tokens = kPlainTokens, .ignore_eos = true}).value();
  Reply guided =
      engine
          .Submit(
              {.input = Tokens{8}, .max_tokens = 40, .format = text::MatchingRegex{"[a-z]{30}"}})
          .value();
  both_are_in.set_value();

  EXPECT_OK(plain.WaitUntilFinished().status);
  EXPECT_THAT(guided.WaitUntilFinished().text, testing::MatchesRegex("[a-z]{30}"));
  EXPECT_EQ(steps_in_flight, std::vector(kPlainTokens - 1, model::StepRunner::kMaxStepsInFlight));
}

TEST(GuidedTest, RepliesKeepToTheirFormatsAndDoNotDependOnHowTheyRun) {
  const text::ModelText text = text::ModelText::Load(FixturePath("text/tiny")).value();
  const auto load = [](const model::ModelOptions& options) {
    return model::LoadModel(FixturePath("models/llama"), OpenDevice("cpu", 1).value().backend,
                            options)
        .value();
  };
  const char* patterns[] = {"[a-z]{20}", "(yes|no)(, (yes|no)){5}", "\\d{3}-[ -~]{9}"};
  std::vector<Request> requests;
  for (int i = 0; i < 12; ++i) {
    requests.push_back({.input = std::vector<int32_t>(1 + 3 * i, 9),
                        .max_tokens = 40,
                        .sampling = {.seed = i},
                        .alternatives = i % 3,
                        .echo = i % 5 == 0});
    if (i % 4 < 3) requests.back().format = text::MatchingRegex{patterns[i % 4]};
  }

  const auto model = load({.context = 96});
  const int64_t page_bytes = model->info().kv_cache_bytes / model->limits().pages;
  const auto cramped =
      load({.context = 96, .max_batch = 12, .step_tokens = 19, .kv_cache_bytes = 8 * page_bytes});
  PlannedAhead ahead(*cramped);
  Engine together(ahead, &text);
  std::vector<Reply> replies;
  replies.reserve(requests.size());
  for (const Request& request : requests) replies.push_back(together.Submit(request).value());

  for (size_t i = 0; i < requests.size(); ++i) {
    const Output alone = Engine(*model, &text).Submit(requests[i]).value().WaitUntilFinished();
    const Output output = replies[i].WaitUntilFinished();
    ASSERT_OK(output.status);
    EXPECT_EQ(output.token_ids, alone.token_ids);
    EXPECT_EQ(output.logprobs, alone.logprobs);
    EXPECT_EQ(output.alternatives.size(), output.logprobs.size());
    if (requests[i].echo) {
      EXPECT_EQ(output.prompt.value().logprobs, alone.prompt.value().logprobs);
    }
    if (i % 4 == 3) continue;
    EXPECT_EQ(output.finish_reason, FinishReason::kStop);
    EXPECT_TRUE(std::regex_match(output.text, std::regex(patterns[i % 4]))) << output.text;
  }
}

}  // namespace
}  // namespace bitsift::engine
