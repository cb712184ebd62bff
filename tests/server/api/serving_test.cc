// The parts of a server that need no gRPC.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "base/system/file_descriptor.h"
#include "server/api/transport/http/http_server.h"
#include "server/api/transport/listener.h"
#include "server/serving/metrics.h"
#include "server/serving/models/model_admin.h"
#include "tests/server/api/counting_model.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

std::unique_ptr<serving::ServedModel> Counter(const std::string& name) {
  return std::make_unique<serving::ServedModel>(name, std::make_unique<CountingModel>(),
                                                std::nullopt);
}

engine::Request RequestToCount(int tokens) {
  return {.input = std::vector<int32_t>{0}, .max_tokens = tokens};
}

std::string ReadToEnd(int descriptor) {
  std::string text;
  std::array<char, 4096> chunk{};
  for (ssize_t size = 0; (size = read(descriptor, chunk.data(), chunk.size())) > 0;) {
    text.append(chunk.data(), size);
  }
  return text;
}

TEST(KeysTest, ReadsAFileHoweverItWasSaved) {
  for (const char* text : {"a\nb\n", "a\r\nb", "\uFEFFa\rb\r", "# x, y\n\n  a \n\tb\n", "a, b,"}) {
    EXPECT_THAT(serving::ParseKeys(text).value(), ElementsAre("a", "b")) << text;
  }
}

TEST(KeysTest, NamesWhatIsWrongAndNotTheKey) {
  const auto invalid = [](const char* text) { return IsError(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(serving::ParseKeysFile("name,key\nalice,123\n"), invalid("no comma"));
  EXPECT_THAT(serving::ParseKeys("--log-format=json"), invalid("does not start"));
  EXPECT_THAT(serving::ParseKeys("# none\n"), invalid("at least one key"));
  EXPECT_THAT(serving::ParseKeys("\"a\""), invalid("without quotes"));
  EXPECT_THAT(serving::ParseKeys(std::string("\xFF\xFE"
                                             "a\0",
                                             4)),
              invalid("UTF-16"));
  EXPECT_THAT(serving::ParseKeys(std::string(serving::kMaxKeyBytes + 1, 'a')),
              invalid("at most 4096 bytes"));
  const absl::Status spaced = serving::ParseKeys("a\nsecret # mine").status();
  EXPECT_THAT(spaced, invalid("key 2: "));
  EXPECT_THAT(spaced.ToString(), Not(HasSubstr("secret")));
}

TEST(KeysTest, GiveEachTheirOwnRights) {
  const serving::Keys keys(std::vector<std::string>{"u1", "u2"}, std::vector<std::string>{"root"});
  EXPECT_EQ(keys.Check("Bearer u2", serving::Right::kUse).value(), 2);
  EXPECT_EQ(keys.Check("bearer  root", serving::Right::kUse).value(), 3);
  EXPECT_OK(keys.Check("Bearer root", serving::Right::kAdminister));
  EXPECT_THAT(keys.Check("Bearer u1", serving::Right::kAdminister),
              IsError(StatusCode::kPermissionDenied, "admin"));
  for (const char* header : {"", "u1", "Bearer ", "Bearer u", "Bearer u11", "Basic u1"}) {
    EXPECT_THAT(keys.Check(header, serving::Right::kUse),
                IsError(StatusCode::kUnauthenticated, "key"));
  }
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

TEST(ListenerTest, KnowsLoopback) {
  for (const char* host : {"127.0.0.1", "127.1.2.3", "::1", "localhost"})
    EXPECT_TRUE(IsLoopback({host})) << host;
  for (const char* host : {"0.0.0.0", "::", "192.0.2.1"}) EXPECT_FALSE(IsLoopback({host})) << host;
}

class HttpServerTest : public testing::Test {
 protected:
  void Start(HttpOptions options = {}) {
    options.address = {"127.0.0.1"};
    server_ = HttpServer::Start(options, [](const HttpRequestHead& request) {
                return HttpAnswer{.body = "<" + request.path + ">"};
              }).value();
  }

  FileDescriptor Send(const std::string& bytes) {
    FileDescriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in to = {AF_INET, htons(server_->address().port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&to), sizeof(to)), 0);
    EXPECT_EQ(write(client.get(), bytes.data(), bytes.size()), std::ssize(bytes));
    return client;
  }

  std::string Ask(const std::string& bytes) { return ReadToEnd(Send(bytes).get()); }

 private:
  std::unique_ptr<HttpServer> server_;
};

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrder) {
  Start();
  EXPECT_THAT(Ask("GET /a?x HTTP/1.1\r\n\r\nHEAD /b HTTP/1.1\r\n\r\nGET /c HTTP/1.0\r\n\r\n"),
              testing::MatchesRegex("HTTP[^<]*</a>HTTP[^<]*HTTP[^<]*</c>"));
}

TEST_F(HttpServerTest, NeverTakesABodyForARequest) {
  Start();
  EXPECT_THAT(Ask("POST /a HTTP/1.1\r\nContent-Length: 19\r\n\r\nGET /b HTTP/1.1\r\n\r\n"),
              EndsWith("</a>"));
}

TEST_F(HttpServerTest, RefusesNonsenseAndLargeHeaders) {
  Start();
  EXPECT_THAT(Ask("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), HasSubstr("400 Bad Request"));
  std::string many;
  for (int i = 0; i < 3000; ++i) many += "a: b\r\n";
  for (const std::string& headers : {many, "a: " + std::string(20000, 'b') + "\r\n"}) {
    EXPECT_THAT(Ask("GET / HTTP/1.0\r\n" + headers + "\r\n"), HasSubstr("limit of 16 KiB"));
  }
}

TEST_F(HttpServerTest, DropsAClientThatNeverFinishes) {
  Start({.timeout = std::chrono::milliseconds(50)});
  EXPECT_EQ(Ask("GET / HT"), "");
}

TEST_F(HttpServerTest, IdleClientsCannotKeepANewOneOut) {
  Start({.max_connections = 2, .timeout = std::chrono::hours(1)});
  const std::array idle = {Send(""), Send("")};
  EXPECT_THAT(Ask("GET /a HTTP/1.0\r\n\r\n"), EndsWith("</a>"));
  EXPECT_EQ(ReadToEnd(idle[0].get()), "");
}

}  // namespace
}  // namespace bitsift::api
