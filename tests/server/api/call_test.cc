// What Call does for every API.
#include "server/serving/calls/call.h"

#include <fcntl.h>

#include <memory>
#include <vector>

#include "absl/synchronization/notification.h"
#include "base/system/file_descriptor.h"
#include "tests/server/api/counting_model.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using Prompt = std::vector<int32_t>;

class CallTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(state.models.Install(std::make_unique<serving::ServedModel>(
        "counter", std::unique_ptr<model::Model>(model), std::nullopt)));
  }
  void TearDown() override { model->AllowSteps(CountingModel::kNoLimit); }

  serving::CallRecord RecordOf(const char* authorization = "") const {
    return {.method = "Test",
            .caller =
                serving::Caller::Identify(*state.keys.Get(), {authorization}, serving::Right::kUse)
                    .value()};
  }

  static void Submit(serving::Call& call, serving::Submission submission) {
    absl::Notification submitted;
    call.Submit(std::move(submission), /*request_bytes=*/0, [&submitted] { submitted.Notify(); });
    submitted.WaitForNotification();
  }

  static std::vector<engine::Output> AwaitOutput(serving::Call& call) {
    absl::Notification ready;
    call.OnReady([&ready] { ready.Notify(); });
    ready.WaitForNotification();
    return call.Take();
  }

  CountingModel* const model = new CountingModel;
  const FileDescriptor nowhere{open("/dev/null", O_WRONLY | O_CLOEXEC)};
  Log log{{.descriptor = nowhere.get()}};
  serving::ServerState state{log, {}, {.calls = 1}};
};

TEST_F(CallTest, NumbersChoicesThroughTheInputsAndCountsEachPromptOnce) {
  serving::Call call(state, RecordOf());
  Submit(call,
         {.inputs = {Prompt{1, 2, 3}, Prompt{7}}, .choices = 2, .settings = {.max_tokens = 2}});
  std::vector<Prompt> replies;
  for (const engine::Output& choice : AwaitOutput(call)) replies.push_back(choice.token_ids);
  EXPECT_THAT(replies, ElementsAre(Prompt{4, 5}, Prompt{4, 5}, Prompt{8, 9}, Prompt{8, 9}));
  EXPECT_TRUE(call.finished());
  EXPECT_EQ(call.record().model, "counter");
  EXPECT_TRUE(call.record().first_token.has_value());
  EXPECT_EQ(call.record().usage.value().prompt_tokens, 4);
  EXPECT_EQ(call.record().usage.value().completion_tokens, 8);
  call.End(call.status());
  EXPECT_EQ(state.call_log.counts().at({"counter", "Test", StatusCode::kOk}), 1);
}

TEST_F(CallTest, AStreamHasEachTokenAsItComesAndACancelEndsEveryChoice) {
  model->AllowSteps(1);
  serving::Call call(state, RecordOf());
  Submit(call, {.inputs = {Prompt{0}}, .choices = 2, .stream = true});
  EXPECT_THAT(AwaitOutput(call).at(0).token_ids, ElementsAre(1));
  EXPECT_FALSE(call.finished());
  call.Cancel();
  model->AllowSteps(CountingModel::kNoLimit);
  while (!call.finished()) AwaitOutput(call);
  EXPECT_THAT(call.status(), IsError(StatusCode::kCancelled, "cancelled"));
}

TEST_F(CallTest, ARefusedSubmissionFinishesWithItsError) {
  serving::Call unknown(state, RecordOf());
  Submit(unknown, {.model = "other", .inputs = {Prompt{0}}});
  EXPECT_THAT(AwaitOutput(unknown), testing::IsEmpty());
  EXPECT_THAT(unknown.status(), IsError(StatusCode::kNotFound, "other"));

  serving::Call abandoned(state, RecordOf());
  abandoned.Cancel();
  Submit(abandoned, {.inputs = {Prompt{0}}});
  EXPECT_THAT(AwaitOutput(abandoned), testing::IsEmpty());
  EXPECT_THAT(abandoned.status(), IsError(StatusCode::kCancelled, "cancelled"));
}

TEST_F(CallTest, OnlyTheSameCallerWithTheSameSaltSharesACachedPrefix) {
  const auto cached = [this](const char* authorization, const char* salt) {
    serving::Call call(state, RecordOf(authorization));
    Submit(call, {.inputs = {Prompt(40, 1)}, .settings = {.max_tokens = 1}, .cache_salt = salt});
    AwaitOutput(call);
    return call.usage().cached_tokens;
  };
  EXPECT_EQ(cached("Bearer a", ""), 0);
  EXPECT_EQ(cached("Bearer b", ""), 0);
  EXPECT_EQ(cached("Bearer a", "salt"), 0);
  EXPECT_EQ(cached("Bearer a", ""), 2 * kPageTokens);
}

TEST_F(CallTest, TooManyLogprobsAreRefusedBeforeAnyStep) {
  model->AllowSteps(0);
  serving::Call call(state, RecordOf());
  Submit(
      call,
      {.inputs = {Prompt{0}}, .choices = 128, .settings = {.max_tokens = 196, .alternatives = 20}});
  EXPECT_TRUE(call.finished());
  EXPECT_THAT(call.status(), IsError(StatusCode::kInvalidArgument, "could have 526848"));
}

TEST_F(CallTest, KeepsItsPlaceUntilItIsDestroyed) {
  {
    serving::Call call(state, RecordOf());
    ASSERT_OK(call.Admit([] {}));
    EXPECT_THAT(serving::Call(state, RecordOf()).Admit([] {}),
                IsError(StatusCode::kResourceExhausted, "1 open calls"));
  }
  EXPECT_EQ(state.live_calls.count(), 0);
}

}  // namespace
}  // namespace bitsift::api
