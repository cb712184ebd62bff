// The server and the C++ client on loopback, around a model whose steps the tests control.
#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "clients/cpp/client.h"
#include "server/api/grpc_server.h"
#include "server/api/transport/listen_address.h"
#include "server/serving/calls/dispatcher.h"
#include "tests/server/api/counting_model.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

constexpr int kMaxQueue = 4;
constexpr int kEndless = CountingModel::kContext - 1;

// Whether `condition` comes true. The limit only turns a hang into a failure.
bool Eventually(const std::function<bool()>& condition) {
  const absl::Time limit = absl::Now() + absl::Seconds(60);
  while (!condition() && absl::Now() < limit) absl::SleepFor(absl::Milliseconds(1));
  return condition();
}

// Its reply is 1, 2, ..., `tokens`.
v1::GenerateRequest CountTo(int tokens) {
  v1::GenerateRequest request;
  request.mutable_tokens()->add_ids(0);
  request.set_max_tokens(tokens);
  return request;
}

absl::StatusOr<v1::GenerateResponse> ReadAll(ReplyStream& stream) {
  v1::GenerateResponse reply;
  while (const auto piece = stream.Next()) AppendPiece(*piece, reply);
  RETURN_IF_ERROR(stream.status());
  return reply;
}

void ExpectCount(ReplyStream& stream, int tokens) {
  ASSERT_OK_AND_ASSIGN(const v1::GenerateResponse reply, ReadAll(stream));
  std::vector<int32_t> expected(tokens);
  std::iota(expected.begin(), expected.end(), 1);
  EXPECT_TRUE(std::ranges::equal(reply.token_ids(), expected));
  EXPECT_EQ(reply.finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(reply.usage().completion_tokens(), tokens);
}

class GrpcServerTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(state.models.Install(std::unique_ptr<serving::ServedModel>(&served)));
    ASSERT_OK_AND_ASSIGN(server, GrpcServer::Start({{.host = "127.0.0.1"}}, state));
    client = std::make_unique<Client>(
        Client::Create(server->address().ToString(), {.retries = 0}).value());
  }
  void TearDown() override { model->AllowSteps(CountingModel::kNoLimit); }

  engine::EngineStats Stats() { return served.engine().stats(); }

  bool AwaitRequests(int count) {
    return Eventually([&] {
      const engine::EngineStats stats = Stats();
      return stats.running + stats.waiting == count;
    });
  }

  // Steps the model slowly, so that an endless request cannot end by itself.
  bool AwaitFreedEngine() {
    return Eventually([&] {
      model->AllowSteps(1);
      const engine::EngineStats stats = Stats();
      return stats.running + stats.waiting + stats.used_pages == 0;
    });
  }

  CountingModel* const model = new CountingModel;
  serving::ServedModel& served = *new serving::ServedModel(
      "counter", std::unique_ptr<model::Model>(model), {}, {.max_queue = kMaxQueue});
  Log log{{.level = LogLevel::kError}};
  serving::ServerState state{log};
  std::unique_ptr<GrpcServer> server;
  std::unique_ptr<Client> client;
};

TEST_F(GrpcServerTest, SendsEachTokenBeforeTheNextIsMade) {
  model->AllowSteps(0);
  const auto stream = client->Generate(CountTo(3));
  for (int token = 1; token <= 3; ++token) {
    model->AllowSteps(1);
    const auto piece = stream->Next();
    ASSERT_TRUE(piece.has_value());
    EXPECT_THAT(piece->token_ids(), ElementsAre(token));
    EXPECT_EQ(piece->has_usage(), token == 3);
  }
  EXPECT_OK(ReadAll(*stream));
}

TEST_F(GrpcServerTest, Scores) {
  v1::ScoreRequest request;
  for (const int id : {4, 5, 2}) request.mutable_tokens()->add_ids(id);
  ASSERT_OK_AND_ASSIGN(const v1::ScoreResponse score, client->Score(request));
  EXPECT_THAT(score.token_ids(), ElementsAre(4, 5, 2));
  EXPECT_THAT(score.logprobs(), ElementsAre(-1, -9));
}

TEST_F(GrpcServerTest, CancelFreesTheEngine) {
  model->AllowSteps(1);
  const auto stream = client->Generate(CountTo(kEndless));
  ASSERT_TRUE(stream->Next().has_value());
  stream->Cancel();
  EXPECT_THAT(ReadAll(*stream), IsError(StatusCode::kCancelled, ""));
  EXPECT_TRUE(AwaitFreedEngine());
  EXPECT_LT(Stats().completion_tokens, kEndless);
}

TEST_F(GrpcServerTest, DeadlineFreesTheEngine) {
  model->AllowSteps(1);
  const auto stream = client->Generate(CountTo(kEndless), {.timeout = std::chrono::seconds(1)});
  EXPECT_THAT(ReadAll(*stream), IsError(StatusCode::kDeadlineExceeded, ""));
  EXPECT_TRUE(AwaitFreedEngine());
  EXPECT_LT(Stats().completion_tokens, kEndless);
}

TEST_F(GrpcServerTest, AScoreEndsAtItsDeadlineAndAtAStop) {
  v1::ScoreRequest request;
  request.mutable_tokens()->mutable_ids()->Resize(kEndless, 1);
  model->AllowSteps(0);
  EXPECT_THAT(client->Score(request, {.timeout = std::chrono::seconds(1)}),
              IsError(StatusCode::kDeadlineExceeded, ""));
  EXPECT_TRUE(AwaitFreedEngine());

  model->AllowSteps(0);
  const std::jthread scorer([&] {
    EXPECT_THAT(client->Score(request), IsError(StatusCode::kUnavailable, "shutting down"));
  });
  ASSERT_TRUE(AwaitRequests(1));
  const std::jthread stopper([&] { server->Stop(absl::ZeroDuration()); });
  EXPECT_TRUE(Eventually([&] { return !served.engine().health().ok(); }));
  model->AllowSteps(CountingModel::kNoLimit);
}

TEST_F(GrpcServerTest, SurvivesCancelsThatRaceWithCompletion) {
  std::vector<std::jthread> callers;
  callers.reserve(CountingModel::kBatch);
  for (int seed = 0; seed < CountingModel::kBatch; ++seed) {
    callers.emplace_back([this, seed] {
      std::mt19937 random(seed);
      for (int call = 0; call < 500; ++call) {
        CallOptions options;
        if (random() % 4 == 0) options.timeout = std::chrono::milliseconds(random() % 3);
        const auto stream = client->Generate(CountTo(1 + random() % 8), options);
        for (auto reads = random() % 3; reads > 0; --reads) stream->Next();
      }
    });
  }
  callers.clear();
  EXPECT_TRUE(AwaitFreedEngine());
  model->AllowSteps(CountingModel::kNoLimit);
  ExpectCount(*client->Generate(CountTo(5)), 5);
}

TEST_F(GrpcServerTest, ReaderThatStallsHoldsUpNoOneAndLosesNothing) {
  const auto stalled = client->Generate(CountTo(kEndless));
  EXPECT_TRUE(Eventually([&] { return Stats().completion_tokens == kEndless; }));
  ExpectCount(*client->Generate(CountTo(100)), 100);
  ExpectCount(*stalled, kEndless);
}

TEST_F(GrpcServerTest, RefusesAtOnceWhenTheQueueIsFull) {
  model->AllowSteps(0);
  std::vector<std::unique_ptr<ReplyStream>> accepted(CountingModel::kBatch + kMaxQueue);
  for (auto& stream : accepted) stream = client->Generate(CountTo(3));
  ASSERT_TRUE(AwaitRequests(accepted.size()));
  EXPECT_THAT(ReadAll(*client->Generate(CountTo(3))),
              IsError(StatusCode::kResourceExhausted, "queue is full"));
  model->AllowSteps(CountingModel::kNoLimit);
  for (const auto& stream : accepted) ExpectCount(*stream, 3);
}

TEST_F(GrpcServerTest, StopFinishesLiveRequestsAndRefusesNewOnes) {
  model->AllowSteps(0);
  const auto live = client->Generate(CountTo(50));
  ASSERT_TRUE(AwaitRequests(1));
  const std::jthread stopper([&] { server->Stop(absl::Minutes(5)); });
  EXPECT_TRUE(Eventually([&] { return !served.engine().health().ok(); }));
  EXPECT_THAT(ReadAll(*client->Generate(CountTo(3))),
              IsError(StatusCode::kUnavailable, "shutting down"));
  model->AllowSteps(CountingModel::kNoLimit);
  ExpectCount(*live, 50);
}

TEST_F(GrpcServerTest, StopEndsWhatOutlastsTheGrace) {
  model->AllowSteps(0);
  const auto live = client->Generate(CountTo(kEndless));
  ASSERT_TRUE(AwaitRequests(1));
  const std::jthread stopper([&] { server->Stop(absl::ZeroDuration()); });
  EXPECT_TRUE(AwaitFreedEngine());
  EXPECT_THAT(ReadAll(*live), IsError(StatusCode::kUnavailable, "shutting down"));
}

TEST_F(GrpcServerTest, ReportsAFaultOfTheDevice) {
  model->AllowSteps(1);
  const auto live = client->Generate(CountTo(50));
  ASSERT_TRUE(live->Next().has_value());
  model->Break();
  EXPECT_THAT(ReadAll(*live), IsError(StatusCode::kUnavailable, "fell off the bus"));
}

TEST_F(GrpcServerTest, AReplacedModelFinishesItsRequestsWhileTheNewOneTakesOthers) {
  model->AllowSteps(0);
  const auto live = client->Generate(CountTo(50));
  ASSERT_TRUE(AwaitRequests(1));
  ASSERT_OK_AND_ASSIGN(const bool replaced,
                       state.models.Install(std::make_unique<serving::ServedModel>(
                           "counter", std::make_unique<CountingModel>(), std::nullopt)));
  EXPECT_TRUE(replaced);
  ExpectCount(*client->Generate(CountTo(3)), 3);
  model->AllowSteps(CountingModel::kNoLimit);
  ExpectCount(*live, 50);
}

TEST_F(GrpcServerTest, EveryCallIsCountedOnceAndLeavesNoneOpen) {
  ExpectCount(*client->Generate(CountTo(3)), 3);
  EXPECT_FALSE(ReadAll(*client->Generate(CountTo(0))).ok());
  model->AllowSteps(0);
  EXPECT_FALSE(ReadAll(*client->Generate(CountTo(9), {.timeout = std::chrono::seconds(1)})).ok());
  EXPECT_TRUE(AwaitFreedEngine());
  EXPECT_TRUE(Eventually([&] { return state.live_calls.count() == 0; }));
  const auto counts = state.call_log.counts();
  ASSERT_EQ(counts.size(), 3);
  EXPECT_EQ(counts.at({"counter", "Generate", StatusCode::kOk}), 1);
  EXPECT_EQ(counts.at({"counter", "Generate", StatusCode::kInvalidArgument}), 1);
}

TEST_F(GrpcServerTest, RefusesAPortInUse) {
  EXPECT_THAT(GrpcServer::Start({server->address()}, state),
              IsError(StatusCode::kUnavailable, "already in use"));
}

TEST(ListenAddressTest, ReadsWhatItWrites) {
  for (const char* text : {"127.0.0.1:50051", "localhost:0", "[::]:65535"}) {
    ASSERT_OK_AND_ASSIGN(const ListenAddress address, ListenAddress::Parse(text));
    EXPECT_EQ(address.ToString(), text);
  }
}

TEST(ListenAddressTest, RefusesWhatIsNoAddress) {
  for (const char* text : {"", "50051", ":50051", "::1:80", "[a]:80", "http://a:80"}) {
    EXPECT_THAT(ListenAddress::Parse(text), IsError(StatusCode::kInvalidArgument, "HOST:PORT"));
  }
  for (const char* text : {"a:", "a:-1", "a:65536", "a:80x"}) {
    EXPECT_THAT(ListenAddress::Parse(text), IsError(StatusCode::kInvalidArgument, "0 to 65535"));
  }
}

TEST(DispatcherTest, BoundsTheBacklogOfLargeRequestsAndLetsSmallOnesPass) {
  absl::Notification release;
  std::atomic<int> done = 0;
  {
    serving::Dispatcher dispatcher;
    const auto slow = [&](const absl::Status& turn) {
      release.WaitForNotification();
      done += turn.ok();
    };
    const auto turn_of = [&dispatcher](serving::Dispatcher::Job job) {
      const auto turn = std::make_shared<std::promise<absl::Status>>();
      dispatcher.Prepare(std::move(job),
                         [turn](const absl::Status& status) { turn->set_value(status); });
      return turn->get_future().get();
    };
    constexpr size_t kSmall = serving::Dispatcher::kSmallRequestBytes;
    for (int i = 0; i < 4; ++i)
      dispatcher.Prepare({1, serving::Dispatcher::kMaxBacklogBytes / 4}, slow);
    EXPECT_THAT(turn_of({1, kSmall + 1}),
                IsError(StatusCode::kResourceExhausted, "try again later"));
    EXPECT_OK(turn_of({1, kSmall}));
    EXPECT_OK(turn_of({2, kSmall + 1}));
    EXPECT_THAT(turn_of({2, 0, [] { return true; }}), IsError(StatusCode::kCancelled, "cancelled"));
    dispatcher.Abandon();
    EXPECT_THAT(turn_of({2, 0, [] { return false; }}),
                IsError(StatusCode::kUnavailable, "shutting"));
    release.Notify();
  }
  EXPECT_EQ(done, 4);
}

}  // namespace
}  // namespace bitsift::api
