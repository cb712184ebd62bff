// The parts of a server that need no gRPC.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "base/system/file_descriptor.h"
#include "server/serving/metrics.h"
#include "server/serving/models/model_admin.h"
#include "tests/server/api/counting_model.h"
#include "tests/server/api/read_to_end.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using absl::StatusCode;
using ::testing::EndsWith;
using ::testing::HasSubstr;

std::unique_ptr<serving::ServedModel> Counter(const std::string& name) {
  return std::make_unique<serving::ServedModel>(name, std::make_unique<CountingModel>(),
                                                std::nullopt);
}

engine::Request RequestToCount(int tokens) {
  return {.input = std::vector<int32_t>{0}, .max_tokens = tokens};
}

struct Member final : serving::LiveCalls::Member {
  void Evict() override { evicted = true; }
  bool evicted = false;
};

TEST(LiveCallsTest, OnlyAStalledCallMakesWayAndOnlyAtTheLimit) {
  serving::LiveCalls calls({.calls = 2, .stall = absl::Seconds(30)});
  const auto at = absl::FromUnixSeconds;
  Member reading;
  Member stalled;
  Member late;
  Member later;
  ASSERT_OK(calls.Admit(stalled, at(0)));
  calls.StartSending(stalled, 10, at(50));
  ASSERT_OK(calls.Admit(reading, at(79)));
  calls.StartSending(reading, 10, at(0));
  calls.StopSending(reading);
  EXPECT_THAT(calls.Admit(late, at(79)), IsError(StatusCode::kResourceExhausted, "2 open calls"));
  EXPECT_FALSE(stalled.evicted);
  EXPECT_OK(calls.Admit(late, at(80)));
  EXPECT_TRUE(stalled.evicted);
  EXPECT_FALSE(calls.Admit(later, at(1000)).ok());
  EXPECT_FALSE(reading.evicted);
}

TEST(LiveCallsTest, AnAccountThatHasEveryPlaceKeepsNoOtherOut) {
  serving::LiveCalls calls({.calls = 4});
  std::array<Member, 6> members;
  for (int i = 0; i < 4; ++i) ASSERT_OK(calls.Admit(members[i], absl::UnixEpoch(), 1));
  EXPECT_FALSE(calls.Admit(members[4], absl::UnixEpoch(), 1).ok());
  EXPECT_OK(calls.Admit(members[4], absl::UnixEpoch(), 2));
  EXPECT_FALSE(calls.Admit(members[5], absl::UnixEpoch(), 3).ok());
}

TEST(LiveCallsTest, BoundsWhatAllReadersLeaveUnread) {
  serving::LiveCalls calls({.unsent_bytes = 1 << 20});
  Member first;
  Member second;
  ASSERT_OK(calls.Admit(first, absl::UnixEpoch()));
  calls.StartSending(first, 2 << 20, absl::UnixEpoch());
  EXPECT_THAT(calls.Admit(second, absl::UnixEpoch()),
              IsError(StatusCode::kResourceExhausted, "1 MiB of replies"));
  calls.Remove(first);
  EXPECT_OK(calls.Admit(second, absl::UnixEpoch()));
}

std::string Logged(bool json, const Log::Fields& fields) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  const FileDescriptor reader(ends[0]);
  {
    const FileDescriptor writer(ends[1]);
    Log log({.json = json, .level = LogLevel::kWarning, .descriptor = writer.get()});
    log.Event(LogLevel::kInfo, "hidden", fields);
    log.Event(LogLevel::kWarning, "shown", fields);
  }
  return ReadToEnd(reader.get());
}

TEST(LogTest, TextStaysWithinItsField) {
  const Log::Fields fields = {{"a", "plain"}, {"b", "x\n\"y\" z=\x1b\xFF"}, {"c", 3}};
  EXPECT_THAT(Logged(false, fields).substr(24),
              R"( warning shown a=plain b="x\n\"y\" z=\u001b\ufffd" c=3)"
              "\n");
  EXPECT_THAT(Logged(true, fields),
              EndsWith(R"("event":"shown","a":"plain","b":"x\n\"y\" z=\u001b\ufffd","c":3})"
                       "\n"));
}

TEST(LogTest, CountsTheLinesThatAFullDiskLoses) {
  const FileDescriptor full(open("/dev/full", O_WRONLY | O_CLOEXEC));
  Log log({.descriptor = full.get()});
  for (int i = 0; i < 3; ++i) log.Event(LogLevel::kInfo, "lost", {});
  while (log.dropped_lines() < 3) log.Flush();
  EXPECT_EQ(log.dropped_lines(), 3);
}

TEST(TraceParentTest, FollowsTheStandard) {
  const std::string ids = "-" + std::string(32, 'a') + "-" + std::string(16, '1');
  for (const std::string& valid : {"00" + ids + "-01", "cc" + ids + "-00-later"}) {
    const serving::TraceParent trace = serving::ParseTraceParent(valid).value();
    EXPECT_EQ("-" + trace.trace_id + "-" + trace.parent_id, ids);
  }
  for (const std::string& invalid :
       {std::string(), "00" + ids, "ff" + ids + "-01", "00" + ids + "-01-later", "00" + ids + "-0G",
        "00-" + std::string(32, '0') + "-" + std::string(16, '1') + "-01"}) {
    EXPECT_FALSE(serving::ParseTraceParent(invalid)) << invalid;
  }
}

TEST(CallIdTest, IsTheClientsOnlyIfPlain) {
  EXPECT_EQ(serving::ChooseCallId("trace-1.a"), "trace-1.a");
  for (const std::string& offered : {std::string(), std::string("a b"), std::string(129, 'a')}) {
    EXPECT_THAT(serving::ChooseCallId(offered), testing::MatchesRegex("[0-9a-f]{16}"));
  }
}

class ServerStateTest : public testing::Test {
 protected:
  const FileDescriptor nowhere{open("/dev/null", O_WRONLY | O_CLOEXEC)};
  Log log{{.descriptor = nowhere.get()}};
  serving::ServerState state{log};
};

TEST_F(ServerStateTest, FindsAModelByNameOrAlone) {
  EXPECT_THAT(state.models.Find(""), IsError(StatusCode::kNotFound, "has none"));
  ASSERT_OK(state.models.Install(Counter("b")));
  EXPECT_EQ(state.models.Find("").value()->name(), "b");
  ASSERT_OK(state.models.Install(Counter("a")));
  EXPECT_THAT(state.models.Find(""), IsError(StatusCode::kInvalidArgument, R"(has "a", "b")"));
  ASSERT_OK(state.models.Remove("b"));
  EXPECT_THAT(state.models.Find("b"), IsError(StatusCode::kNotFound, R"(has "a")"));
}

TEST_F(ServerStateTest, ARequestThatHasFoundAModelOutlivesItsRemoval) {
  ASSERT_OK(state.models.Install(Counter("a")));
  serving::ModelRegistry::Lease lease = state.models.Find("a").value();
  ASSERT_OK(state.models.Remove("a"));
  std::jthread freeing([&] { state.models.FreeRetired(); });
  absl::SleepFor(absl::Milliseconds(20));  // time for a wrong one to stop the engine
  absl::StatusOr<engine::Reply> reply = lease->engine().Submit(RequestToCount(5000));
  lease.reset();
  freeing.join();
  ASSERT_OK(reply);
  const engine::Output output = reply->Take();
  EXPECT_OK(output.status);
  EXPECT_EQ(output.token_ids.size(), 5000);
}

TEST_F(ServerStateTest, AFaultEndsTheRequestsOfEveryModelWithItsCause) {
  auto model = std::make_unique<CountingModel>();
  CountingModel& counting = *model;
  counting.AllowSteps(0);
  ASSERT_OK(state.models.Install(
      std::make_unique<serving::ServedModel>("a", std::move(model), std::nullopt)));
  ASSERT_OK_AND_ASSIGN(engine::Reply reply,
                       state.models.Find("a").value()->engine().Submit(RequestToCount(9)));
  state.models.Abort(absl::UnavailableError("the device failed"));
  counting.AllowSteps(CountingModel::kNoLimit);
  EXPECT_THAT(reply.WaitUntilFinished().status, IsError(StatusCode::kUnavailable, "device failed"));
}

TEST_F(ServerStateTest, MetricsCountTokensAndEscapeNames) {
  ASSERT_OK(state.models.Install(Counter("a\"\\")));
  state.models.Find("").value()->engine().Submit(RequestToCount(7))->WaitUntilFinished();
  const std::string page = serving::RenderMetrics(state);
  EXPECT_THAT(page, HasSubstr(R"(bitsift_generated_tokens_total{model="a\"\\"} 7)"
                              "\n"));
  EXPECT_THAT(page, HasSubstr(R"(first_token_seconds_count{model="a\"\\"} 1)"
                              "\n"));
  EXPECT_THAT(page, HasSubstr(R"(latency_seconds_bucket{model="a\"\\",le="+Inf"} 6)"
                              "\n"));
}

TEST_F(ServerStateTest, StoppingAbandonsALoadAndThoseBehindIt) {
  const TempFolder folder;
  folder.Write("m/config.json", "");
  absl::Notification loading;
  std::atomic<int> refused = 0;
  const auto done = [&](const auto& loaded) { refused += absl::IsUnavailable(loaded.status()); };
  {
    serving::ModelAdmin admin(state, canonical(folder.path()),
                              [&](const serving::LoadOrder& order, const auto& abandoned) {
                                loading.Notify();
                                while (!abandoned) std::this_thread::yield();
                                return Counter(order.name);
                              });
    ASSERT_OK(admin.Load({.path = "m"}, done));
    loading.WaitForNotification();
    for (int i = 0; i < serving::ModelAdmin::kMaxWaitingChanges; ++i)
      ASSERT_OK(admin.Load({.path = "m"}, done));
    EXPECT_THAT(admin.Load({.path = "m"}, done),
                IsError(StatusCode::kResourceExhausted, "waiting"));
  }
  EXPECT_EQ(refused, 1 + serving::ModelAdmin::kMaxWaitingChanges);
  EXPECT_TRUE(state.models.List().empty());
}

TEST(HealthTest, AFaultIsNotForgottenByAStop) {
  serving::Health health;
  health.Advance(serving::Health::Phase::kServing);
  EXPECT_THAT(health.report().ready, IsError(StatusCode::kUnavailable, "no model"));
  health.SetHasModels(true);
  EXPECT_OK(health.report().ready);
  EXPECT_OK(health.report().live);
  health.Advance(serving::Health::Phase::kFailed);
  health.Advance(serving::Health::Phase::kStopping);
  EXPECT_THAT(health.report().live, IsError(StatusCode::kUnavailable, "device failed"));
}

}  // namespace
}  // namespace bitsift::api
