#include "server/text/reply/text_stream.h"

#include <random>

#include "absl/strings/str_join.h"
#include "base/utf8.h"
#include "tests/testing.h"

namespace bitsift::text {
namespace {

using testing::ElementsAre;

Tokenizer LoadTokenizer(const std::string& style) {
  return Tokenizer::Load(FixturePath("text/" + style + "/tokenizer.json")).value();
}

std::vector<int32_t> Ids(const Tokenizer& tokenizer, std::string_view text) {
  return tokenizer.Encode(text, {.add_special_tokens = false}).value();
}

struct Output {
  std::vector<std::string> chunks;  // One for each id, and one for the end.
  std::string text;
  std::vector<std::string> shares;  // One for each id.
  bool stopped = false;
};

Output Stream(const Tokenizer& tokenizer, const std::vector<int32_t>& ids,
              TextStreamOptions options = {}) {
  options.token_texts = true;
  TextStream stream = TextStream::Create(tokenizer, options).value();
  Output output;
  for (size_t i = 0; i <= ids.size(); ++i) {
    const TextStream::Chunk chunk = i < ids.size() ? stream.Push(ids[i]) : stream.Flush();
    EXPECT_EQ(FindInvalidUtf8(chunk.text), std::nullopt);
    output.chunks.push_back(chunk.text);
    output.text += chunk.text;
    output.stopped = chunk.stopped;
    for (const TokenText& share : chunk.token_texts) output.shares.push_back(share.bytes);
  }
  EXPECT_EQ(output.shares.size(), ids.size());
  EXPECT_EQ(absl::StrJoin(output.shares, ""), output.text);
  return output;
}

// What comes before the first stop string to be completed, the longest where several end together.
std::optional<std::string> BeforeStop(const std::string& text, std::span<const std::string> stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, end - longest);
  }
  return std::nullopt;
}

TEST(TextStreamTest, HoldsACharacterUntilItIsWhole) {
  for (const char* style : {"tiny", "llama2"}) {
    const Tokenizer tokenizer = LoadTokenizer(style);
    std::vector<int32_t> ids = Ids(tokenizer, "\U0001F600");
    ids.erase(ids.begin(), ids.end() - 4);
    EXPECT_THAT(Stream(tokenizer, ids).chunks, ElementsAre("", "", "", "\U0001F600", ""));
    ids.resize(1);
    EXPECT_THAT(Stream(tokenizer, ids).chunks, ElementsAre("", "\uFFFD"));
  }
}

TEST(TextStreamTest, HoldsOnlyWhatMayStartAStopString) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  const std::vector<std::string> stop = {"XYZ"};
  EXPECT_THAT(Stream(tokenizer, Ids(tokenizer, "QXYQXY"), {.stop = stop}).chunks,
              ElementsAre("Q", "", "", "XYQ", "", "", "XY"));
  const Output stopped = Stream(tokenizer, Ids(tokenizer, "XXYZQ"), {.stop = stop});
  EXPECT_THAT(stopped.chunks, ElementsAre("", "X", "", "", "", ""));
  EXPECT_TRUE(stopped.stopped);
}

TEST(TextStreamTest, StopsWhereAPlainSearchDoes) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  std::mt19937 random(3);
  const auto random_text = [&](size_t most) {
    constexpr std::array kPieces = {"t", "h", "e", " ", "the", "\u00e9", "\u00e8"};
    std::string text;
    for (size_t count = 1 + random() % most; count > 0; --count) {
      text += kPieces[random() % kPieces.size()];
    }
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string text = random_text(30);
    const std::vector<std::string> stop = {random_text(3) + "e", random_text(5), random_text(8)};
    const Output output = Stream(tokenizer, Ids(tokenizer, text), {.stop = stop});
    const std::optional<std::string> before = BeforeStop(text, stop);
    ASSERT_EQ(output.text, before.value_or(text)) << testing::PrintToString(stop);
    ASSERT_EQ(output.stopped, before.has_value());
  }
}

TEST(TextStreamTest, AnyIdsGiveWholeCharactersThatAddUpToDecode) {
  std::mt19937 random(4);
  for (const char* style : {"tiny", "llama2", "odd_options"}) {
    const Tokenizer tokenizer = LoadTokenizer(style);
    const int32_t padded_size = tokenizer.size() + 11;
    std::vector<int32_t> ids(5000);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % padded_size);
    EXPECT_EQ(
        Stream(tokenizer, ids).text,
        tokenizer.Decode(ids, {.skip_special_tokens = true, .padded_size = padded_size}).value());
  }
}

TEST(TextStreamTest, KeepsTheSpaceAfterAPrompt) {
  const Tokenizer tokenizer = LoadTokenizer("llama2");
  const std::vector<int32_t> word = Ids(tokenizer, "the");
  EXPECT_EQ(Stream(tokenizer, word).text, "the");
  EXPECT_EQ(Stream(tokenizer, word, {.prompt = word}).text, " the");
}

TEST(TextStreamTest, WritesSpecialTokensOnlyWhenAsked) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  const std::vector<int32_t> ids = Ids(tokenizer, "a<|im_end|>b");
  EXPECT_EQ(Stream(tokenizer, ids).text, "ab");
  EXPECT_EQ(Stream(tokenizer, ids, {.skip_special_tokens = false}).text, "a<|im_end|>b");
}

// The text, with "$" after it if a stop string ended it.
std::string Until(const std::vector<std::string>& stop, const std::string& style,
                  std::string_view reply, bool include_stop = false) {
  const Tokenizer tokenizer = LoadTokenizer(style);
  const Output output =
      Stream(tokenizer, Ids(tokenizer, reply), {.stop = stop, .include_stop = include_stop});
  return output.text + (output.stopped ? "$" : "");
}

TEST(TextStreamTest, StopsAtAStringThatSpellsAControlToken) {
  const char* reply = "Noon.\n<|im_start|>user<|im_end|><|im_start|>tool";
  EXPECT_EQ(Until({"<|im_start|>"}, "tiny", reply), "Noon.\n$");
  EXPECT_EQ(Until({"<|im_start|>user"}, "tiny", reply), "Noon.\n$");
  EXPECT_EQ(Until({".\n<|im_start|>"}, "tiny", reply), "Noon$");
  EXPECT_EQ(Until({"\n<|im_start|>us"}, "tiny", reply), "Noon.$");
  EXPECT_EQ(Until({"<|im_start|>tool"}, "tiny", reply), "Noon.\nuser$");
  EXPECT_EQ(Until({"<|im_end|><|im_start|>"}, "tiny", reply), "Noon.\nuser$");
  EXPECT_EQ(Until({"<|im_start|>users"}, "tiny", reply), "Noon.\nusertool");
}

TEST(TextStreamTest, PartOfAControlTokensSpellingIsNotInTheText) {
  EXPECT_EQ(Until({"<", "start", "|>b", "<|im_start|>c"}, "tiny", "a<|im_start|>b"), "ab");
  EXPECT_EQ(Until({"ab", "<|im_start|>c"}, "tiny", "xa<|im_start|>b"), "x$");
}

TEST(TextStreamTest, StopsAtAControlTokenThatPlainTokensSpell) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  const std::vector<std::string> stop = {"<|im_start|>"};
  const auto ids = tokenizer.EncodeMarked(MarkedText("a<|im_start|>b", /*marked=*/true)).value();
  EXPECT_EQ(Stream(tokenizer, ids, {.stop = stop}).text, "a");
}

TEST(TextStreamTest, StopsAtAStringAsTheTokenizerWritesIt) {
  // One puts a space after a control token, and the other swallows white space there too.
  EXPECT_EQ(Until({"<s>user"}, "llama2_legacy", "the<s>user"), "the$");
  EXPECT_EQ(Until({"<|end|>\n<|user|>\n"}, "phi3", "the<|end|>\n<|user|>\nHello"), "the$");
}

TEST(TextStreamTest, CanKeepTheStopString) {
  EXPECT_EQ(Until({"he"}, "tiny", "in them", /*include_stop=*/true), "in the$");
  EXPECT_EQ(Until({".<|im_start|>u"}, "tiny", "a<|im_start|>.<|im_start|>user", true),
            "a.<|im_start|>u$");
  EXPECT_EQ(Until({"ab"}, "tiny", "a<|im_start|>bc", /*include_stop=*/true), "ab$");
}

TEST(TextStreamTest, GivesEachTokenItsShareOfTheText) {
  const Tokenizer tokenizer = LoadTokenizer("llama2");
  const auto shares = [&](const std::vector<std::string>& tokens, const std::string& stop = "x") {
    std::vector<int32_t> ids;
    ids.reserve(tokens.size());
    for (const std::string& token : tokens) ids.push_back(tokenizer.FindToken(token).value());
    return Stream(tokenizer, ids, {.stop = {&stop, 1}}).shares;
  };
  const std::string the = "\u2581the";
  EXPECT_THAT(shares({"<s>", the, "<s>", the}), ElementsAre("", "the", "", " the"));
  EXPECT_THAT(shares({the, the, the}, "e th"), ElementsAre("th", "", ""));
  EXPECT_THAT(shares({"<0xC3>", "<s>", "<0xA9>"}), ElementsAre("\xC3", "", "\xA9"));
  EXPECT_THAT(shares({"<0xC3>", the, "<0xC3>"}), ElementsAre("\uFFFD", " the", "\uFFFD"));
}

TEST(TextStreamTest, AnAbandonedOutputStillAccountsForEveryToken) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  const std::vector<std::string> stop = {"her"};
  TextStream stream = TextStream::Create(tokenizer, {.stop = stop, .token_texts = true}).value();
  EXPECT_EQ(stream.Push(Ids(tokenizer, " the").at(0)).text, " t");
  const TextStream::Chunk last = stream.Abandon();
  EXPECT_EQ(last.text, "");
  EXPECT_THAT(last.token_texts, ElementsAre(testing::Field(&TokenText::bytes, " t")));
}

TEST(TextStreamTest, RefusesBadStopStrings) {
  const Tokenizer tokenizer = LoadTokenizer("tiny");
  const auto create = [&](const std::string& second) {
    const std::vector<std::string> stop = {"a", second};
    return TextStream::Create(tokenizer, {.stop = stop}).status();
  };
  EXPECT_THAT(create(""), IsError(kInvalid, "stop string 1 is empty"));
  EXPECT_THAT(create("\xC3"), IsError(kInvalid, "UTF-8"));
  EXPECT_THAT(create(std::string(TextStream::kMaxStopBytes, 'a')), IsError(kInvalid, "at most"));
}

}  // namespace
}  // namespace bitsift::text
