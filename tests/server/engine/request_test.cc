// What a request may hold, and how the text of its reply ends.
#include <cmath>
#include <limits>

#include "base/files.h"
#include "server/engine/engine.h"
#include "server/engine/request/check_request.h"
#include "server/text/model_text.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

using absl::StatusCode;
using Strings = std::vector<std::string>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

class RequestTest : public testing::Test {
 protected:
  RequestTest() { limits_.vocabulary = text_.tokenizer().size(); }

  absl::StatusOr<TokenizedRequest> Check(const Request& request) const {
    return CheckRequest(request, limits_, &text_);
  }

  void ExpectInvalid(const Request& request, const char* message) const {
    EXPECT_THAT(Check(request).status(), IsError(StatusCode::kInvalidArgument, message));
  }

  Tokens Encode(std::string_view text) const {
    return text_.tokenizer().Encode(text, {.add_special_tokens = false}).value();
  }

  Tokens ThenEos(Tokens tokens) const {
    tokens.push_back(text_.defaults().eos_ids.at(0));
    return tokens;
  }

  // The reply of a model that says `script` over and over. It plans ahead, so it runs past the end.
  Output Say(const Tokens& script, Request request) const {
    model::StepLimits limits = limits_;
    limits.asynchronous = true;
    FakeRunner runner(limits);
    runner.pick = [&](std::span<const int32_t> history, uint64_t) {
      return script[(history.size() - 1) % script.size()];
    };
    Engine engine(runner, &text_);
    request.input = Encode("a");
    return engine.Submit(request).value().WaitUntilFinished();
  }

  text::ModelText text_ = text::ModelText::Load(FixturePath("text/tiny")).value();
  model::StepLimits limits_ = kFakeLimits;
};

TEST_F(RequestTest, RefusesSettingsOutOfRangeByName) {
  const std::pair<SamplingOptions, const char*> cases[] = {
      {{.values = {{"temperature", -5}}}, "temperature must be finite and at least 0, but is -5"},
      {{.values = {{"temperature", kInfinity}}},
       "temperature must be finite and at least 0, but is inf"},
      {{.values = {{"temperature", NAN}}}, "temperature must be finite and at least 0, but is nan"},
      {{.values = {{"top_k", -1}}}, "top_k must be at least 0, but is -1"},
      {{.values = {{"top_p", 1.5}}}, "top_p must be from 0 to 1, but is 1.5"},
      {{.values = {{"top_p", NAN}}}, "top_p must be from 0 to 1, but is nan"},
      {{.values = {{"min_p", -0.5}}}, "min_p must be from 0 to 1, but is -0.5"},
      {{.values = {{"repetition_penalty", 0}}},
       "repetition_penalty must be from 0.01 to 100, but is 0"},
      {{.values = {{"repetition_penalty", 1e-38F}}}, "repetition_penalty must be from 0.01 to 100"},
      {{.values = {{"repetition_penalty", 1e38F}}}, "repetition_penalty must be from 0.01 to 100"},
      {{.values = {{"presence_penalty", -kInfinity}}},
       "presence_penalty must be from -100 to 100, but is -inf"},
      {{.values = {{"frequency_penalty", 1e38F}}},
       "frequency_penalty must be from -100 to 100, but is 1e+38"},
  };
  for (const auto& [sampling, message] : cases) {
    ExpectInvalid({.input = "a", .sampling = sampling}, message);
  }
  ExpectInvalid({.input = "a", .max_tokens = 0}, "max_tokens must be at least 1, but is 0");
  ExpectInvalid({.input = "a", .max_tokens = INT64_MIN}, "max_tokens must be at least 1");
  EXPECT_EQ(Check({.input = "a", .sampling = {.values = {{"top_k", 0x1p32 + 1}}}})
                .value()
                .steering.settings.top_k,
            0);
}

TEST_F(RequestTest, RefusesInputsThatCannotRun) {
  ExpectInvalid({.input = ""}, "the prompt is empty");
  ExpectInvalid({.input = Tokens(), .task = Task::kScore}, "the prompt is empty");
  ExpectInvalid({.input = Tokens{1, -1}}, "token id -1, at index 1");
  ExpectInvalid({.input = Tokens{limits_.vocabulary}}, "at index 0 of the prompt, is out of range");
  ExpectInvalid({.input = Tokens(257)}, "has 257 tokens, but the context holds 256");
  ExpectInvalid({.input = Tokens(256)}, "no room for a reply");
  ExpectInvalid({.input = "\xff"}, "UTF-8");
  ExpectInvalid({.input = text::Chat{std::vector<text::ChatMessage>(257)}}, "257 messages");
  // Not UTF-8, so the tokenizer would have said something else.
  const std::string huge(256 * kMaxBytesPerToken + 1, '\xff');
  ExpectInvalid({.input = huge}, "16385 bytes, but a context of 256 tokens takes at most 16384");
  ExpectInvalid({.input = text::Chat{{{"user", huge}}}}, "16389 bytes");
  ExpectInvalid({.input = text::Chat{{{"user", ""}}, {{"f", huge}}}}, "16390 bytes");
  limits_.vocabulary = 1;
  ExpectInvalid({.input = "some text"}, "out of range: expected 0 to 0");
}

TEST_F(RequestTest, RefusesStopStringsPastTheLimits) {
  ExpectInvalid({.input = "a", .stop = {"x", ""}}, "stop[1] must have 1 to 1024 bytes, but has 0");
  ExpectInvalid({.input = "a", .stop = {std::string(1025, 'x')}}, "but has 1025");
  ExpectInvalid({.input = "a", .stop = Strings(65, "x")}, "at most 64 strings, but has 65");
  EXPECT_OK(Say({1}, {.max_tokens = 1, .stop = Strings(64, std::string(1024, 'x'))}).status);
}

TEST_F(RequestTest, AModelWithNoTokenizerTakesOnlyIds) {
  for (const Request& request :
       {Request{.input = "a"}, Request{.input = text::Chat{{{"user", "a"}}}},
        Request{.input = Tokens{1}, .stop = {"x"}}}) {
    EXPECT_THAT(CheckRequest(request, limits_, nullptr).status(),
                IsError(StatusCode::kFailedPrecondition, "no tokenizer"));
  }
}

TEST_F(RequestTest, AChatGoesThroughTheTemplate) {
  const text::Chat chat = {{{"user", "Hello"}}};
  EXPECT_EQ(Check({.input = chat}).value().prompt, text_.EncodeChat(chat).value());
}

TEST_F(RequestTest, TheModelsDefaultsFillOnlyTheGaps) {
  const TempFolder folder;
  folder.Write("tokenizer.json", ReadFile(FixturePath("text/tiny/tokenizer.json")).value());
  folder.Write("generation_config.json",
               R"({"do_sample": true, "temperature": 0.5, "top_k": 9, "top_p": 0.75})");
  ASSERT_OK_AND_ASSIGN(text_, text::ModelText::Load(folder.path()));
  ASSERT_OK_AND_ASSIGN(
      const TokenizedRequest tokenized,
      Check({.input = "a", .sampling = {.values = {{"temperature", 0}}, .seed = 0}}));
  EXPECT_EQ(tokenized.steering.settings.temperature, 0);
  EXPECT_EQ(tokenized.steering.settings.top_k, 9);
  EXPECT_EQ(tokenized.steering.settings.top_p, 0.75);
  EXPECT_EQ(tokenized.steering.settings.repetition_penalty, 1);
  EXPECT_EQ(tokenized.steering.settings.seed, 0);
  EXPECT_NE(Check({.input = "a"}).value().steering.settings.seed,
            Check({.input = "a"}).value().steering.settings.seed);
}

TEST_F(RequestTest, AGreedyModelSamplesOnceARequestHasAFilterOrASeed) {
  const TempFolder folder;
  folder.Write("tokenizer.json", ReadFile(FixturePath("text/tiny/tokenizer.json")).value());
  folder.Write("generation_config.json", R"({"temperature": 0.5, "top_k": 9})");
  ASSERT_OK_AND_ASSIGN(text_, text::ModelText::Load(folder.path()));
  const auto settings = [&](const SamplingOptions& asked) {
    return Check({.input = "a", .sampling = asked}).value().steering.settings;
  };
  EXPECT_EQ(settings({}).temperature, 0);
  EXPECT_EQ(settings({.seed = 1}).temperature, 0.5);
  EXPECT_EQ(settings({.values = {{"top_p", 0.9}}}).temperature, 0.5);
  EXPECT_EQ(settings({.values = {{"temperature", 0}}, .seed = 1}).temperature, 0);
  EXPECT_EQ(settings({.values = {{"temperature", 1}}}).top_k, 9);
}

TEST_F(RequestTest, ChoicesAreTokenizedOnceAndEachIsTheReplyToItsOwnSeed) {
  FakeRunner runner(limits_);
  Engine engine(runner, &text_);
  const Request chat = {.input = text::Chat{{{"user", "Hello"}}},
                        .max_tokens = 9,
                        .sampling = {.seed = 5},
                        .stop = {"never"},
                        .ignore_eos = true};
  const Request echo = {
      .input = "Hello", .max_tokens = 9, .sampling = {.seed = 5}, .logprobs = true, .echo = true};
  for (Request request : {chat, echo}) {
    const int64_t before = text_.tokenizer().encoded_texts();
    ASSERT_OK_AND_ASSIGN(std::vector<Reply> choices,
                         engine.SubmitChoices(request, engine.Check(request, 16).value(), 16));
    EXPECT_EQ(text_.tokenizer().encoded_texts() - before, 1 + std::ssize(request.stop));
    ASSERT_EQ(choices.size(), 16);
    for (Reply& choice : choices) {
      const Output alone = engine.Submit(request).value().WaitUntilFinished();
      const Output output = choice.WaitUntilFinished();
      ASSERT_OK(output.status);
      EXPECT_EQ(output.token_ids, alone.token_ids);
      EXPECT_EQ(output.text, alone.text);
      EXPECT_EQ(output.prompt.has_value(), request.echo);
      ++*request.sampling.seed;
    }
  }
}

TEST_F(RequestTest, ChoicesThatDoNotAllFitTakeNoPlace) {
  FakeRunner runner(limits_);
  Engine engine(runner, &text_, {.max_queue = 2});
  const Request request = {.input = "a", .max_tokens = 2};
  const TokenizedRequest tokenized = engine.Check(request, 2).value();
  EXPECT_THAT(engine.SubmitChoices(request, tokenized, engine.capacity() + 1).status(),
              IsError(StatusCode::kResourceExhausted, "the queue is full"));
  EXPECT_OK(engine.SubmitChoices(request, tokenized, engine.capacity()).status());
}

TEST_F(RequestTest, OnlyTwoPlanesGiveAChoiceOfPrecision) {
  limits_.codec = Codec::kInt4;
  EXPECT_EQ(Check({.input = "a", .weight_bits = 4}).value().precision, Precision::kFull);
  ExpectInvalid({.input = "a", .weight_bits = 8}, "must be 4 for a model in int4, but is 8");
  limits_.codec = Codec::kInt4Plus4;
  EXPECT_EQ(Check({.input = "a"}).value().precision, Precision::kFull);
  EXPECT_EQ(Check({.input = "a", .weight_bits = 8}).value().precision, Precision::kFull);
  EXPECT_EQ(Check({.input = "a", .task = Task::kScore, .weight_bits = 4}).value().precision,
            Precision::kCoarse);
  ExpectInvalid({.input = "a", .weight_bits = 0}, "must be 4 or 8, but is 0");
}

TEST_F(RequestTest, AllowedTokensComeInAnyOrderAndAreChecked) {
  EXPECT_THAT(Check({.input = "a", .allowed_token_ids = {9, 2, 9}}).value().steering.allowed_tokens,
              testing::ElementsAre(2, 9));
  ExpectInvalid({.input = "a", .allowed_token_ids = {9, -1}}, "index 1 of allowed_token_ids");
  ExpectInvalid({.input = "a", .allowed_token_ids = Tokens(model::kMaxAllowedTokens + 1)},
                "at most 32768");
}

TEST_F(RequestTest, EndOfTextReleasesWhatWasHeldBack) {
  const Tokens script = ThenEos(Encode("Привет 🙂 ST"));
  const Output output = Say(script, {.stop = {"STOP"}});
  EXPECT_EQ(output.text, "Привет 🙂 ST");
  EXPECT_EQ(output.token_ids, script);
  EXPECT_EQ(output.finish_reason, FinishReason::kStop);
}

TEST_F(RequestTest, MaxTokensReleasesWhatWasHeldBack) {
  const Tokens script = Encode("one ST");
  const Output output = Say(script, {.max_tokens = script.size(), .stop = {"STOP"}});
  EXPECT_EQ(output.text, "one ST");
  EXPECT_EQ(output.finish_reason, FinishReason::kLength);
}

TEST_F(RequestTest, AStopStringEndsTheReplyAtItsOwnLastToken) {
  const Tokens script = Encode("one STOP");
  for (const size_t max_tokens : {script.size(), script.size() + 50}) {
    const Output output = Say(script, {.max_tokens = max_tokens, .stop = {"STOP"}});
    EXPECT_EQ(output.text, "one ");
    EXPECT_EQ(output.usage.completion_tokens, script.size());
    EXPECT_EQ(output.finish_reason, FinishReason::kStop);
  }
}

TEST_F(RequestTest, AnErrorLeaksNoStartOfAStopString) {
  Tokens script = Encode("one ST");
  script.push_back(kNoToken);
  const Output output = Say(script, {.stop = {"STOP"}});
  EXPECT_THAT(output.status, IsError(StatusCode::kInternal, "not finite"));
  EXPECT_EQ(output.text, "one ");
}

TEST_F(RequestTest, IgnoreEosRunsPastTheEndOfText) {
  const Tokens script = ThenEos(Encode("go"));
  const Output output = Say(script, {.max_tokens = 3 * script.size(), .ignore_eos = true});
  EXPECT_EQ(output.text, "gogogo");
  EXPECT_EQ(output.finish_reason, FinishReason::kLength);
}

}  // namespace
}  // namespace bitsift::engine
