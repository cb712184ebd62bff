// The load generator's reader of streamed replies. An input is the body of a response.

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/utf8.h"
#include "clients/cpp/loadtest/openai/chunks.h"
#include "clients/cpp/loadtest/openai/event_stream.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

using Cuts = std::vector<std::string_view>;

Cuts CutAtRandom(std::string_view bytes, Dice& dice) {
  const size_t longest = dice.Below(2) == 0 ? 3 : 100;
  Cuts cuts;
  for (; !bytes.empty(); bytes.remove_prefix(cuts.back().size())) {
    cuts.push_back(bytes.substr(0, dice.Below(longest)));
  }
  return cuts;
}

// The events up to any error, and whether there was none.
std::pair<std::vector<ServerEvent>, bool> EventsIn(const Cuts& cuts, size_t limit = 1 << 20) {
  EventStreamParser parser(limit);
  std::vector<ServerEvent> events;
  const auto keep = [&](const ServerEvent& event) {
    REQUIRE(event.data.size() <= limit);
    events.push_back(event);
    return absl::OkStatus();
  };
  for (const std::string_view bytes : cuts) {
    if (!Accepted(parser.Feed(bytes, keep))) return {events, false};
  }
  return {events, true};
}

void CheckEventStream(const std::string& input, Dice& dice) {
  const size_t limit = dice.Below(400);
  REQUIRE(EventsIn({input}, limit) == EventsIn(CutAtRandom(input, dice), limit));
  const auto events = EventsIn({input});
  REQUIRE(events == EventsIn(CutAtRandom(input, dice)));

  const std::string text = absl::StrReplaceAll(input, {{"\r\n", "\n"}, {"\r", "\n"}});
  for (const std::string& other :
       {text, AsOnWindows(text), absl::StrReplaceAll(text, {{"\n", "\r"}})}) {
    REQUIRE(events == EventsIn(CutAtRandom(other, dice)));
  }
  // Any text comes back from an event that has its lines as data.
  const std::string wrapped = absl::StrCat(
      ": hello\nevent:e\ndata: ", absl::StrReplaceAll(text, {{"\n", "\nid: 1\ndata: "}}), "\n\n");
  REQUIRE(EventsIn(CutAtRandom(wrapped, dice)).first == std::vector<ServerEvent>{{"e", text}});
}

void CheckShown(const std::string& message) {
  REQUIRE(message.size() < 400 && !FindInvalidUtf8(message) && Printable(message) == message);
}

// With `ticks`, each cut comes a second after the one before it.
std::pair<TimedReply, absl::Status> ReplyIn(const Cuts& cuts, bool ticks = false) {
  ChunkReader reader;
  absl::Status status;
  for (size_t i = 0; i < cuts.size() && status.ok(); ++i)
    status = reader.Feed(cuts[i], ticks ? i : 0);
  return {std::move(reader).Finish(), status};
}

int64_t TokensIn(const TimedReply& reply) {
  int64_t tokens = 0;
  for (const TimedReply::Piece& piece : reply.pieces) {
    REQUIRE(piece.tokens >= 0);
    tokens += piece.tokens;
  }
  return tokens;
}

// A reply that is made of the input's words comes back with its text, and its usage's tokens.
void CheckTokensAddUp(const std::string& input, Dice& dice) {
  const std::string text = WholeCharacters(input);
  std::string stream;
  std::string said;
  for (const absl::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    absl::StrAppend(&said, word);
    absl::StrAppend(&stream, R"(data: {"choices": [{"text": )", Json(std::string(word)).dump(),
                    "}]}\n\n");
  }
  const int64_t tokens = 1 + dice.Below(dice.Below(2) == 0 ? 60 : INT32_MAX);
  absl::StrAppend(&stream, R"(data: {"usage": {"completion_tokens": )", tokens, "}}\n\n");
  const auto [reply, status] = ReplyIn({stream});
  REQUIRE(status.ok() && reply.text == said && !reply.guessed_tokens && TokensIn(reply) == tokens);
  // The first chunk decides the time to the first token.
  REQUIRE(reply.pieces[0].tokens > 0);
  for (const TimedReply::Piece& piece : reply.pieces) {
    REQUIRE(piece.tokens > 0 || tokens < std::ssize(reply.pieces));
  }
}

bool TryEvents(std::string_view input) {
  Dice dice(input);
  CheckEventStream(std::string(input), dice);
  CheckTokensAddUp(std::string(input), dice);
  CheckShown(ErrorMessageIn(input));

  const auto whole = ReplyIn({input});
  REQUIRE(whole == ReplyIn(CutAtRandom(input, dice)));
  const auto [reply, status] = ReplyIn(CutAtRandom(input, dice), /*ticks=*/true);
  REQUIRE(std::ranges::is_sorted(reply.pieces, {}, &TimedReply::Piece::time));
  REQUIRE(!FindInvalidUtf8(reply.text) && (reply.text.empty() || TokensIn(reply) > 0));
  REQUIRE(reply.prompt_tokens >= 0 && reply.cached_tokens >= 0);
  if (Accepted(status)) return reply.finished;
  REQUIRE(absl::IsDataLoss(status));
  CheckShown(std::string(status.message()));
  return false;
}

std::vector<std::string> EventsExamples() {
  return {
      R"(: keep-alive

data: {"choices":[{"delta":{"role":"assistant","content":null}}],"usage":null}

data: {"choices":[{"delta":{"reasoning_content":"Let me see"}}]}

data: {"choices":[{"delta":{"content":"Caf\u00e9 au lait"},"finish_reason":"length"}]}

data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":7,
data: "prompt_tokens_details":{"cached_tokens":8}}}

data: [DONE]

)",
      R"(data:{"choices":[{"text":"a b"}],"usage":{"completion_tokens":2}}

event: ping
data: 12:00

data:{"choices":[{"text":"","finish_reason":"stop"}],"usage":{"completion_tokens":3}}

)",
      R"(data: {"choices":[{"delta":{"tool_calls":[{"function":{"name":"f","arguments":"{"}}]}}]}

data: {"choices":[{"delta":{"content":[{"text":"a"},{"thinking":[{"text":"b"}]}]}}]}

data: {"usage":{"completion_tokens":40,"completion_tokens_details":{"reasoning_tokens":30}}}

data: [DONE]

)"};
}

}  // namespace

const Target kEvents = {"events", TryEvents, EventsExamples, R"(
    data event id retry message error object detail abort reasoning accepted_draft_tokens [DONE] :)"};

}  // namespace bitsift::fuzz
