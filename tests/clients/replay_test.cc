// How the load generator reads a streamed reply, and makes a chat's next request of it.
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "clients/cpp/loadtest/conversation.h"
#include "clients/cpp/loadtest/openai/chunks.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

using Pieces = std::vector<TimedReply::Piece>;

TEST(EventStreamTest, FollowsTheStandard) {
  std::vector<ServerEvent> events;
  const absl::Status status = EventStreamParser().Feed(
      "\uFEFFdata:  a\r\n:note\rdata\ndata:b:c\n\nevent: lost\n\nData: x\ndata:\n\n"
      "event: e\nid: 1\ndata: d\r\rdata: unfinished\n",
      [&events](const ServerEvent& event) {
        events.push_back(event);
        return absl::OkStatus();
      });
  EXPECT_TRUE(status.ok());
  EXPECT_EQ(events, (std::vector<ServerEvent>{{"", " a\n\nb:c"}, {"", ""}, {"e", "d"}}));
}

// Event number i comes at second i.
TimedReply ReadChunks(const std::vector<std::string>& events) {
  ChunkReader reader;
  for (size_t i = 0; i < events.size(); ++i) {
    EXPECT_EQ(reader.Feed(absl::StrCat("data: ", events[i], "\n\n"), i), absl::OkStatus());
  }
  return std::move(reader).Finish();
}

std::string Delta(const std::string& member, const std::string& text, int tokens_so_far = 0) {
  return absl::StrFormat(R"({"choices":[{"delta":{"%s":"%s"}}],"usage":{"completion_tokens":%d}})",
                         member, text, tokens_so_far);
}

TEST(ChunksTest, CountsByTheUsageInEachChunk) {
  const TimedReply reply =
      ReadChunks({Delta("role", "assistant"), Delta("reasoning", "Hm", 2), Delta("content", "a", 7),
                  Delta("content", "held back", 7), Delta("content", "", 8), "[DONE]"});
  EXPECT_EQ(reply.pieces, (Pieces{{1, 2}, {2, 5}, {3, 0}, {4, 1}}));
  EXPECT_EQ(reply.text, "aheld back");
  EXPECT_TRUE(reply.finished && !reply.guessed_tokens);
}

TEST(ChunksTest, SharesALastUsageByLength) {
  const auto with_usage = [](const std::string& usage) {
    return ReadChunks({Delta("content", "ab"), Delta("content", "cdefgh"), Delta("content", "ij"),
                       R"({"choices":[],"usage":)" + usage + "}"});
  };
  EXPECT_EQ(with_usage(R"({"completion_tokens":3})").pieces, (Pieces{{0, 1}, {1, 1}, {2, 1}}));
  EXPECT_EQ(with_usage(R"({"completion_tokens":8})").pieces, (Pieces{{0, 2}, {1, 4}, {2, 2}}));
  EXPECT_EQ(with_usage(R"({"completion_tokens":1})").pieces, (Pieces{{0, 1}, {1, 0}, {2, 0}}));
  EXPECT_EQ(
      with_usage(R"({"completion_tokens":93,"completion_tokens_details":{"reasoning_tokens":90}})")
          .pieces,
      (Pieces{{0, 91}, {1, 1}, {2, 1}}));
  const TimedReply guessed = with_usage("null");
  EXPECT_EQ(guessed.pieces, (Pieces{{0, 1}, {1, 1}, {2, 1}}));
  EXPECT_TRUE(guessed.guessed_tokens && !guessed.finished);
}

TEST(ChunksTest, NamesWhatIsWrong) {
  for (const auto& [event, message] : std::vector<std::pair<std::string, std::string>>{
           {R"(data: {"error":{"message":"out of\nmemory"}})", "error: out of memory"},
           {R"(data: {"object":"error","message":"m"})", "error: m"},
           {"event: error\ndata: plain", "error: plain"},
           {R"(data: {"choices":[{"finish_reason":"abort"}]})", "abort"},
           {R"(data: {"usage":{"completion_tokens":1e18}})", "completion_tokens"},
           {"data: <html>", "no JSON object: <html>"},
           {std::string(17 << 20, 'x'), "an event has over"}}) {
    EXPECT_THAT(std::string(ChunkReader().Feed(event + "\n\n", 0).message()),
                ::testing::HasSubstr(message));
  }
}

// Each request of the replay, as "role:content" for each message.
std::vector<std::string> Replayed(const std::vector<text::ChatMessage>& script, int turns) {
  Conversation conversation = Conversation::Replay({}, {.messages = script}, turns);
  std::vector<std::string> requests;
  do {
    std::string& request = requests.emplace_back();
    for (const v1::ChatMessage& message : conversation.request().chat().messages()) {
      absl::StrAppend(&request, message.role().substr(0, 1), ":", message.content(), " ");
    }
  } while (conversation.Advance(absl::StrCat("reply", requests.size())));
  return requests;
}

TEST(ConversationTest, PutsTheServersRepliesInPlaceOfTheScripts) {
  const std::vector<text::ChatMessage> script = {
      {"system", "S"},      {"assistant", "Hi"},  {"user", "a"}, {"user", "b"},
      {"assistant", "one"}, {"assistant", "two"}, {"user", "c"}, {"assistant", "call"},
      {"tool", "result"},   {"assistant", "last"}};
  const std::string first = "s:S a:Hi u:a u:b ";
  const std::string second = first + "a:reply1 u:c ";
  EXPECT_THAT(Replayed(script, 9),
              ::testing::ElementsAre(first, second, second + "a:call t:result "));
  EXPECT_THAT(Replayed(script, 2), ::testing::ElementsAre(first, second));
  EXPECT_THAT(Replayed({{"system", "S"}}, 9), ::testing::ElementsAre("s:S "));
}

}  // namespace
}  // namespace bitsift
