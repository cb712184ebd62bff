// Picking calls out of a reply, and enforcing them.
#include "absl/strings/str_cat.h"
#include "server/text/grammar/automaton.h"
#include "server/text/reply/reply_grammar.h"
#include "server/text/reply/tool_call_parser.h"
#include "tests/testing.h"

namespace bitsift::text {
namespace {

// The text, and then each call as |name arguments.
std::string Picked(const ToolNotation& notation, std::string_view reply, size_t piece,
                   bool one_call = false) {
  ToolCallParser parser(notation, {"add", "now"}, one_call);
  std::string text;
  std::vector<ToolCallPart> calls;
  for (size_t at = 0; at < reply.size(); at += piece)
    parser.Push(reply.substr(at, piece), text, calls);
  parser.Flush(text, calls);
  TokenText whole = {.bytes = std::string(reply)};
  parser.KeepText(whole);
  EXPECT_EQ(whole.bytes, text);
  EXPECT_EQ(whole.in_call, text.empty());
  for (const ToolCallPart& call : calls) {
    EXPECT_EQ(call.id.size(), 9);
    absl::StrAppend(&text, "|", call.name, " ", call.arguments);
  }
  return text;
}

TEST(ToolCallParserTest, FindsTheSameCallsHoweverTheTextIsCut) {
  const struct {
    ToolNotation notation;
    std::string reply;
    const char* expected = nullptr;  // or the reply itself
  } cases[] = {
      {kHermesNotation,
       "Sure.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"}\\\"\"}}\n</tool_call>\n"
       "<tool_call>\n{\"name\": \"now\"}\n</tool_call>",
       R"(Sure.|add {"a": "}\""}|now {})"},
      {kHermesNotation, R"(<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call> Done)",
       R"(Done|add {"a":1})"},
      {kHermesNotation, R"(<tool_call>{"name": "add", "arguments": {"a": [1)", R"(|add {"a": [1)"},
      {kHermesNotation, R"(<tool_call>{"name": "other", "arguments": {}}</tool_call>)"},
      {kHermesNotation, R"(a <tool <<tool_call> is {"name": "add"} <tool_ca)"},
      {kLlama3Notation, R"( {"name": "add", "parameters": {"a": {}}})", R"(|add {"a": {}})"},
      {kLlama3Notation, R"(<|python_tag|>{"name": "now", "parameters": {}}; {"name": "now"})",
       "|now {}|now {}"},
      {kLlama3Notation, R"({"name": "add", "age": 3})"},
      {kLlama3Notation, R"(Try {"name": "add", "parameters": {}})"},
      {kMistralNotation,
       R"([TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}, "id": "x"}, {"name": "now"}])",
       R"(|add {"a": 1}|now {})"},
      {kMistralNotation, "[1, 2] [TOOL] "}};
  for (const auto& [notation, reply, expected] : cases) {
    for (const size_t piece : {1, 2, 7, 1000}) {
      EXPECT_EQ(Picked(notation, reply, piece), expected != nullptr ? expected : reply);
    }
  }
}

TEST(ToolCallParserTest, CanStopAfterOneCall) {
  EXPECT_EQ(Picked(kMistralNotation, R"([TOOL_CALLS][{"name": "now"}, {"name": "add"}])", 99, true),
            "|now {}");
}

bool MayReply(const ToolNotation& notation, const ToolChoice& choice, std::string_view reply) {
  const Tool tools[] = {
      {"add", "", R"({"properties": {"a": {"type": "integer"}}, "required": ["a"]})", true},
      {"now", "", R"({"properties": {}})"}};
  const OutputFormat format;
  grammar::Automaton automaton(std::make_shared<grammar::Grammar>(
      ReplyRules::Create(format, tools, choice, &notation).value().Compile().value()));
  grammar::State state = automaton.start();
  for (const char byte : reply) state = automaton.Next(state, byte);
  return automaton.Accepts(state);
}

TEST(ToolGrammarTest, CallsKeepToTheirNotationAndSchema) {
  const ToolChoice required = {.mode = ToolChoice::Mode::kRequired};
  for (const ToolNotation& notation : {kHermesNotation, kLlama3Notation, kMistralNotation}) {
    const auto call = [&](const char* name, const char* arguments) {
      return absl::StrFormat(R"(%s{"name": "%s", "%s": %s}%s)", notation.before, name,
                             notation.arguments_key, arguments, notation.after);
    };
    for (const ToolChoice& choice : {ToolChoice(), required, ToolChoice{.name = "add"}}) {
      EXPECT_TRUE(MayReply(notation, choice, call("add", R"({"a": 1})")));
      EXPECT_EQ(MayReply(notation, choice, call("now", "{}")), choice.name.empty());
      EXPECT_FALSE(MayReply(notation, choice, call("add", R"({"a": "1"})")));
      EXPECT_FALSE(MayReply(notation, choice, call("add", R"({"a": 1, "b": 2})")));
      EXPECT_FALSE(MayReply(notation, choice, call("now", R"({"a": 1})")));
      EXPECT_FALSE(MayReply(notation, choice, call("other", "{}")));
    }
    EXPECT_TRUE(MayReply(notation, {}, "No <tool> [is] needed"));
    EXPECT_FALSE(MayReply(notation, required, "No"));
  }
}

TEST(ToolGrammarTest, SaysWhyACallCannotBeEnforced) {
  const Tool tools[] = {{"add"}};
  const auto status = [&](const char* name, const ToolNotation* notation) {
    return ReplyRules::Create({}, tools, {.name = name}, notation).status();
  };
  EXPECT_THAT(status("sum", &kHermesNotation), IsError(kInvalid, "no tool \"sum\""));
  EXPECT_THAT(status("add", nullptr),
              IsError(absl::StatusCode::kFailedPrecondition, "--chat-template"));
}

}  // namespace
}  // namespace bitsift::text
