#include "server/engine/engine.h"

#include <future>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "server/eval/benchmark.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

using absl::StatusCode;

Request Generate(const Tokens& prompt, std::optional<int64_t> max_tokens) {
  return {.input = prompt, .max_tokens = max_tokens, .sampling = {.seed = 7}};
}

// Request i asks for 30 tokens after the prompt {i}.
std::vector<Reply> SubmitMany(Engine& engine, int count) {
  std::vector<Reply> replies;
  replies.reserve(count);
  for (int32_t i = 0; i < count; ++i) replies.push_back(engine.Submit(Generate({i}, 30)).value());
  return replies;
}

// Holds the engine's thread inside one step, which then ends with the status given to Open.
class Gate {
 public:
  Gate(FakeRunner& runner, int step) {
    runner.before_step = [this, step](int current) {
      if (current != step) return absl::OkStatus();
      reached_.set_value();
      return opened_.get_future().get();
    };
  }

  void AwaitEngine() { reached_.get_future().wait(); }
  void Open(const absl::Status& status = {}) { opened_.set_value(status); }

 private:
  std::promise<void> reached_;
  std::promise<absl::Status> opened_;
};

// The parameter says whether the device is asynchronous.
class EngineTest : public testing::TestWithParam<bool> {
 protected:
  static model::StepLimits Limits(int pages = kFakeLimits.pages) {
    model::StepLimits limits = WithPages(kFakeLimits, pages);
    limits.asynchronous = GetParam();
    return limits;
  }

  FakeRunner runner_{Limits()};
};

TEST_P(EngineTest, PartsAddUpToTheReply) {
  Engine engine(runner_, nullptr);
  Request request = Generate({1, 2, 3}, 40);
  request.logprobs = true;
  ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit(request));
  Tokens history = {1, 2, 3};
  Output part;
  while (!part.finished) {
    part = reply.Wait();
    ASSERT_EQ(part.logprobs.size(), part.token_ids.size());
    for (size_t i = 0; i < part.token_ids.size(); ++i) {
      ASSERT_EQ(part.token_ids[i], HashedToken(history, 7));
      ASSERT_EQ(part.logprobs[i], HashedLogprob(history, part.token_ids[i]));
      history.push_back(part.token_ids[i]);
    }
  }
  EXPECT_OK(part.status);
  EXPECT_EQ(history.size(), 43);
  EXPECT_EQ(part.finish_reason, FinishReason::kLength);
  EXPECT_EQ(engine.stats().prompt_tokens, 3);
  EXPECT_EQ(engine.stats().completion_tokens, 40);
  part = reply.Take();
  EXPECT_TRUE(part.finished && part.token_ids.empty());
}

TEST_P(EngineTest, TokensWithinTheSendIntervalShareAPart) {
  Gate gate(runner_, 10);
  Engine engine(runner_, nullptr, {.send_interval = absl::Hours(1)});
  ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit(Generate({1}, 30)));
  gate.AwaitEngine();
  Tokens tokens = reply.Take().token_ids;
  EXPECT_EQ(tokens.size(), 1);
  EXPECT_GT(engine.stats().completion_tokens, 5);
  gate.Open();
  const Output rest = reply.Wait();
  EXPECT_TRUE(rest.finished);
  tokens.insert(tokens.end(), rest.token_ids.begin(), rest.token_ids.end());
  EXPECT_EQ(tokens, HashedReply({1}, 7, 30));
  EXPECT_EQ(engine.stats().completion_tokens, 30);
}

TEST_P(EngineTest, AReplyEndsWithTheContext) {
  Engine engine(runner_, nullptr);
  for (const std::optional<int64_t> max_tokens : {std::optional<int64_t>(), {INT64_MAX}}) {
    ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit(Generate(RandomTokens(1, 250), max_tokens)));
    const Output output = reply.WaitUntilFinished();
    EXPECT_EQ(output.usage.completion_tokens, 6);
    EXPECT_EQ(output.finish_reason, FinishReason::kLength);
    EXPECT_TRUE(output.logprobs.empty());
  }
}

TEST_P(EngineTest, AScoreComesInOnePart) {
  Engine engine(runner_, nullptr);
  for (const int length : {1, 2, kFakeLimits.context}) {
    const Tokens tokens = RandomTokens(1, length);
    ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit({.input = tokens, .task = Task::kScore}));
    const Output output = reply.Wait();
    EXPECT_TRUE(output.finished);
    EXPECT_OK(output.status);
    EXPECT_EQ(output.token_ids, tokens);
    EXPECT_EQ(output.logprobs.size(), length - 1);
  }
}

TEST_P(EngineTest, AReaderThatNeverReadsHoldsNoPagesAndNoPlace) {
  Engine engine(runner_, nullptr);
  ASSERT_OK_AND_ASSIGN(Reply stalled, engine.Submit(Generate({1}, 100)));
  ASSERT_OK_AND_ASSIGN(Reply other, engine.Submit(Generate({2}, 200)));
  EXPECT_OK(other.WaitUntilFinished().status);
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running + stats.waiting + stats.used_pages, 0);
  EXPECT_EQ(stalled.Take().token_ids, HashedReply({1}, 7, 100));
}

TEST_P(EngineTest, AReplyThatIsLeftUnreadEndsAtItsLimitAndLosesNothing) {
  Engine engine(runner_, nullptr, {.max_unread_bytes = 40});
  const Output output = engine.Submit(Generate({1}, 200))->WaitUntilFinished();
  EXPECT_THAT(output.status, IsError(StatusCode::kResourceExhausted, "read too slowly"));
  EXPECT_THAT(output.token_ids.size(), testing::AllOf(testing::Gt(10), testing::Lt(14)));
  EXPECT_EQ(output.token_ids, HashedReply({1}, 7, output.token_ids.size()));
}

TEST_P(EngineTest, TenantsShareNoPrefix) {
  Engine engine(runner_, nullptr);
  const auto cached_for = [&](uint8_t tenant) {
    Request request = Generate(RandomTokens(1, 40), 1);
    request.tenant.back() = tenant;
    return engine.Submit(request)->WaitUntilFinished().usage.cached_tokens;
  };
  EXPECT_THAT((std::array{cached_for(0), cached_for(1), cached_for(2), cached_for(1)}),
              testing::ElementsAre(0, 0, 0, 32));
}

TEST_P(EngineTest, AFullQueueRefusesAtOnceAndThenRecovers) {
  Gate gate(runner_, 0);
  Engine engine(runner_, nullptr, {.max_queue = 2});
  std::vector<Reply> replies = SubmitMany(engine, kFakeLimits.sequences + 2);
  EXPECT_THAT(engine.Submit(Generate({1}, 3)).status(),
              IsError(StatusCode::kResourceExhausted, "a batch of 4 requests and 2 more"));
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running + stats.waiting, 6);
  gate.Open();
  EXPECT_OK(replies.front().WaitUntilFinished().status);
  EXPECT_OK(engine.Submit(Generate({1}, 3)).status());
}

TEST_P(EngineTest, DroppingAReplyCancelsItAndStillWakesItsReader) {
  Gate gate(runner_, 0);
  Engine engine(runner_, nullptr);
  int wakes = 0;
  {
    ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit(Generate(RandomTokens(1, 200), 50)));
    gate.AwaitEngine();
    reply.OnReady([&] { ++wakes; });
  }
  gate.Open();
  engine.Drain(absl::InfiniteFuture());
  EXPECT_EQ(wakes, 1);
  EXPECT_LE(engine.stats().steps, 2);
  EXPECT_EQ(engine.stats().used_pages, 0);
}

TEST_P(EngineTest, ADeadlineThatHasPassedCostsNoStep) {
  Engine engine(runner_, nullptr);
  ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit({.input = Tokens{1}, .deadline = absl::Now()}));
  EXPECT_THAT(reply.Wait().status, IsError(StatusCode::kDeadlineExceeded, "deadline"));
  EXPECT_EQ(engine.stats().steps, 0);
}

TEST_P(EngineTest, DrainLetsRunningAndQueuedRequestsFinish) {
  Engine engine(runner_, nullptr);
  std::vector<Reply> replies = SubmitMany(engine, 8);
  EXPECT_OK(engine.health());
  engine.Drain(absl::InfiniteFuture());
  for (int32_t i = 0; i < 8; ++i) EXPECT_EQ(replies[i].Take().token_ids, HashedReply({i}, 7, 30));
  EXPECT_THAT(engine.Submit(Generate({1}, 1)).status(),
              IsError(StatusCode::kUnavailable, "shutting down"));
}

TEST_P(EngineTest, DrainEndsWhatOutlastsItsDeadlineAndLeavesTheDeviceIdle) {
  Gate gate(runner_, 5);
  std::optional<Engine> engine(std::in_place, runner_, nullptr);
  ASSERT_OK_AND_ASSIGN(Reply reply, engine->Submit(Generate({1}, 100)));
  gate.AwaitEngine();
  std::thread drainer([&] { engine->Drain(absl::Now()); });
  while (engine->health().ok()) std::this_thread::yield();
  gate.Open();
  drainer.join();
  EXPECT_EQ(runner_.steps_in_flight(), 0);
  engine.reset();
  const Output output = reply.Take();
  EXPECT_THAT(output.status, IsError(StatusCode::kUnavailable, "shutting down"));
  EXPECT_EQ(output.token_ids, HashedReply({1}, 7, 6));
}

TEST_P(EngineTest, ADeviceErrorFailsLiveAndLaterRequests) {
  Gate gate(runner_, 0);
  std::vector<absl::Status> heard;
  Engine engine(runner_, nullptr,
                {.on_failure = [&](const absl::Status& status) { heard.push_back(status); }});
  std::vector<Reply> replies = SubmitMany(engine, 8);
  gate.Open(absl::InternalError("fell off the bus"));
  const auto failed = IsError(StatusCode::kUnavailable, "the device failed: fell off the bus");
  for (Reply& reply : replies) EXPECT_THAT(reply.WaitUntilFinished().status, failed);
  EXPECT_THAT(engine.Submit(Generate({1}, 1)).status(), failed);
  EXPECT_THAT(engine.health(), failed);
  EXPECT_THAT(heard, testing::ElementsAre(failed));
}

// Reads as a gRPC reactor does: from the wake-up itself, until the reply finishes.
void ReadByCallback(Reply& reply, Tokens& tokens, std::promise<absl::Status>& end) {
  reply.OnReady([&] {
    const Output part = reply.Take();
    tokens.insert(tokens.end(), part.token_ids.begin(), part.token_ids.end());
    if (part.finished) {
      std::promise(std::move(end)).set_value(part.status);
    } else {
      ReadByCallback(reply, tokens, end);
    }
  });
}

TEST_P(EngineTest, CancelsRaceWithCompletion) {
  FakeRunner runner(Limits(16));
  Engine engine(runner, nullptr, {.max_queue = 0});
  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 150; ++i) {
      const Tokens prompt = RandomTokens(random() % 3, 1 + random() % 80);
      const int length = 1 + static_cast<int>(random() % 6);
      // There is a place for each client, provided that a finished reply has given its own up.
      ASSERT_OK_AND_ASSIGN(Reply reply, engine.Submit(Generate(prompt, length)));
      Tokens tokens;
      std::promise<absl::Status> end;
      std::future<absl::Status> ended = end.get_future();
      ReadByCallback(reply, tokens, end);
      ended.wait_for(std::chrono::microseconds(random() % 1000));
      reply.Cancel();
      const absl::Status status = ended.get();
      EXPECT_TRUE(status.ok() ? std::ssize(tokens) == length : absl::IsCancelled(status)) << status;
      EXPECT_EQ(tokens, HashedReply(prompt, 7, static_cast<int>(tokens.size())));
    }
  };
  std::vector<std::jthread> clients;
  clients.reserve(kFakeLimits.sequences);
  for (int seed = 0; seed < kFakeLimits.sequences; ++seed) clients.emplace_back(client, seed);
  clients.clear();
  // The engine must get there by itself, as Drain would take any pages back.
  while (engine.stats().used_pages > 0) std::this_thread::yield();
  EXPECT_EQ(engine.stats().waiting, 0);
}

TEST_P(EngineTest, TheBenchmarkRunsEachPromptOnceAndThenOnlyDecodes) {
  for (const int prompt_tokens : {1, 40, 64, 240}) {
    FakeRunner runner(Limits());
    Engine engine(runner, nullptr);
    const eval::BenchmarkOptions options{
        .prompt_tokens = prompt_tokens, .new_tokens = 16, .streams = 4, .repeat = 3};
    ASSERT_OK_AND_ASSIGN(const eval::BenchmarkResult result, eval::RunBenchmark(engine, options));
    for (eval::Throughput throughput : {result.prefill, result.decode}) {
      ASSERT_EQ(throughput.runs.size(), 3);
      std::ranges::sort(throughput.runs);
      EXPECT_EQ(throughput.median, throughput.runs[1]);
    }
    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.prompt_tokens - stats.cached_tokens, 4 * 4 * (prompt_tokens + 1));
    EXPECT_EQ(stats.completion_tokens, 4 * 4 * (1 + 16));
    EXPECT_EQ(stats.preemptions, 0);
  }
}

TEST_P(EngineTest, TheBenchmarkOfDecodingAloneReadsItsPromptsOnce) {
  FakeRunner runner(Limits());
  Engine engine(runner, nullptr);
  const eval::BenchmarkOptions options{
      .prompt_tokens = 64, .new_tokens = 16, .streams = 4, .repeat = 3, .decode_only = true};
  ASSERT_OK_AND_ASSIGN(const eval::BenchmarkResult result, eval::RunBenchmark(engine, options));
  EXPECT_EQ(result.prefill.runs.size(), 0);
  EXPECT_EQ(result.decode.runs.size(), 3);
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.prompt_tokens - stats.cached_tokens, 4 * (64 + 4));
  EXPECT_EQ(stats.completion_tokens, 4 * (1 + 4 * 16));
}

TEST_P(EngineTest, TheBenchmarkRefusesWhatDoesNotFitAtOnce) {
  FakeRunner runner(Limits(16));
  Engine engine(runner, nullptr);
  const std::pair<eval::BenchmarkOptions, const char*> cases[] = {
      {{.prompt_tokens = 0}, "prompt tokens must be at least 1, but is 0"},
      {{.repeat = -1}, "runs must be at least 1, but is -1"},
      {{.prompt_tokens = INT32_MAX}, "do not fit a context of 256"},
      {{.prompt_tokens = 1, .streams = 5}, "5 streams do not fit a batch of 4"},
      {{.prompt_tokens = 1, .streams = 2}, "2 streams of 9 pages each do not fit"},
  };
  for (const auto& [options, message] : cases) {
    EXPECT_THAT(eval::RunBenchmark(engine, options).status(),
                IsError(StatusCode::kInvalidArgument, message));
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, EngineTest, testing::Bool(), [](const auto& info) {
  return info.param ? "Asynchronous" : "Synchronous";
});

}  // namespace
}  // namespace bitsift::engine
