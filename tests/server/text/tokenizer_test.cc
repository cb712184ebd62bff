#include "server/text/tokenizer/tokenizer.h"

#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/utf8.h"
#include "server/text/tokenizer/bpe/merge_queue.h"
#include "tests/testing.h"

namespace bitsift::text {
namespace {

using testing::ElementsAre;

std::string FileOf(const std::string& style) {
  return ReadFile(FixturePath("text/" + style + "/tokenizer.json")).value();
}

Tokenizer TokenizerOf(const std::string& style) { return Tokenizer::Parse(FileOf(style)).value(); }

// A tokenizer of "a", "b" and "ab", with one edit to its file.
absl::StatusOr<Tokenizer> Edited(const std::string& from, const std::string& to) {
  const std::string file = R"({"normalizer": null, "pre_tokenizer": null, "post_processor": null,
      "decoder": {"type": "Fuse"},
      "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}})";
  return Tokenizer::Parse(absl::StrReplaceAll(file, {{from, to}}));
}

absl::StatusOr<Tokenizer> WithStage(const std::string& stage, const std::string& json) {
  return Edited('"' + stage + "\": null", '"' + stage + "\": " + json);
}

absl::StatusOr<Tokenizer> SplittingOn(const std::string& regex) {
  return WithStage("pre_tokenizer", R"({"type": "Split", "behavior": "Isolated",
                                        "pattern": {"Regex": ")" +
                                        regex + "\"}}");
}

TEST(TokenizerTest, ReadsMergesAsPairsOrAsStrings) {
  for (const char* merges : {R"([["a", "b"]])", R"(["a b"])"}) {
    ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, Edited(R"([["a", "b"]])", merges));
    EXPECT_THAT(tokenizer.Encode("baab").value(), ElementsAre(1, 0, 2));
  }
}

TEST(TokenizerTest, AddsTheFirstTokenOnlyWhenAsked) {
  const Tokenizer tokenizer = TokenizerOf("llama3");
  const int32_t a = *tokenizer.FindToken("a");
  EXPECT_THAT(tokenizer.Encode("a").value(),
              ElementsAre(*tokenizer.FindToken("<|begin_of_text|>"), a));
  EXPECT_THAT(tokenizer.Encode("a", {.add_special_tokens = false}).value(), ElementsAre(a));
}

TEST(TokenizerTest, RefusesWhatItLacksByName) {
  const auto names = [](const char* name) {
    return IsError(absl::StatusCode::kUnimplemented, name);
  };
  EXPECT_THAT(Edited("BPE", "WordPiece"), names("model: WordPiece"));
  EXPECT_THAT(Tokenizer::Parse(R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})"),
              names("model: Unigram"));
  EXPECT_THAT(Edited(R"("BPE")", R"("BPE", "dropout": 0.1)"), names("dropout"));
  EXPECT_THAT(Edited(R"("BPE")", R"("BPE", "end_of_word_suffix": "</w>")"), names("end_of_word"));
  EXPECT_THAT(Edited("Fuse", "CTC"), names("decoder: CTC"));
  EXPECT_THAT(WithStage("normalizer", R"({"type": "Lowercase"})"), names("normalizer: Lowercase"));
  EXPECT_THAT(WithStage("pre_tokenizer", R"({"type": "Whitespace"})"), names("Whitespace"));
  EXPECT_THAT(WithStage("post_processor", R"({"type": "BertProcessing"})"), names("Bert"));
  EXPECT_THAT(SplittingOn(R"(\\h+)"), names("\\h"));
  for (const char* regex : {"[a-z&&b]", "[^a&&[^b]]", "[a&&[^b]c]", "[a[b&&[^c]]]", "[a&&[^^b]]"})
    EXPECT_THAT(SplittingOn(regex), names("character class")) << regex;
}

TEST(TokenizerTest, NamesTheDamageInAFile) {
  EXPECT_THAT(Tokenizer::Parse(""), IsError(kInvalid, "not valid JSON"));
  EXPECT_THAT(Tokenizer::Parse(FileOf("tiny").substr(0, 2000)), IsError(kInvalid, "end of input"));
  EXPECT_THAT(Tokenizer::Parse("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
              IsError(kInvalid, "Git LFS"));
  EXPECT_THAT(Tokenizer::Parse(std::string(100'000, '[')), IsError(kInvalid, "nested"));
  EXPECT_THAT(Tokenizer::Parse(FileOf("tiny") + '\0' + "more"), IsError(kInvalid, "UTF-16"));
  EXPECT_THAT(Tokenizer::Parse("[]"), IsError(kInvalid, "model: it is missing"));
  EXPECT_THAT(Edited(R"("b": 1)", R"("b": -1)"), IsError(kInvalid, "the id of token \"b\""));
  EXPECT_THAT(Edited(R"("b": 1)", R"("b": 4000000000)"), IsError(kInvalid, "got 4000000000"));
  EXPECT_THAT(Edited(R"("ab")", R"("c")"), IsError(kInvalid, "not in the vocabulary"));
  EXPECT_THAT(Edited(R"(["a", "b"])", R"(["a"])"), IsError(kInvalid, "merge 0 has 1 tokens"));
  EXPECT_THAT(SplittingOn("(a"), IsError(kInvalid, "regular expression (a"));
}

TEST(TokenizerTest, LimitsTheStepsOfAStage) {
  const auto with_steps = [](int count) {
    std::string json = R"({"type": "Sequence", "normalizers": [{"type": "NFC"})";
    for (int step = 2; step < count; ++step) json += R"(, {"type": "NFC"})";
    return WithStage("normalizer", json + "]}");
  };
  EXPECT_OK(with_steps(32));
  EXPECT_THAT(with_steps(33), IsError(kInvalid, "normalizer: more than 32 steps"));
}

TEST(TokenizerTest, SurvivesSeededDamage) {
  std::mt19937 random(1);
  int loaded = 0;
  for (const char* style : {"llama3", "llama2_legacy", "odd_options"}) {
    const std::string good = FileOf(style);
    for (int trial = 0; trial < 300; ++trial) {
      std::string file = good;
      // Most of the file is vocabulary, so half of the trials aim at the settings before it.
      file[random() % (trial % 2 == 0 ? file.size() : 1500)] = "019a \"[{,-\xFF"[random() % 11];
      const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Parse(file);
      if (!tokenizer.ok()) continue;
      ++loaded;
      ASSERT_OK_AND_ASSIGN(const auto ids, tokenizer->Encode("the <s> caf\u00e9 word 12,\n"));
      ASSERT_OK_AND_ASSIGN(const std::string text, tokenizer->Decode(ids));
      EXPECT_EQ(FindInvalidUtf8(text), std::nullopt);
    }
  }
  EXPECT_GT(loaded, 0);
}

TEST(TokenizerTest, RefusesBadText) {
  const Tokenizer tokenizer = TokenizerOf("tiny");
  for (const char* text :
       {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"}) {
    EXPECT_THAT(tokenizer.Encode(text), IsError(kInvalid, "UTF-8 at byte 2"));
  }
  EXPECT_THAT(tokenizer.Encode(std::string(Tokenizer::kMaxTextBytes + 1, 'a')),
              IsError(kInvalid, "at most"));
}

TEST(TokenizerTest, DecodesPaddingAsNothingAndRefusesIdsPastIt) {
  const Tokenizer tokenizer = TokenizerOf("tiny");
  const int32_t a = *tokenizer.FindToken("a");
  const DecodeOptions padded = {.padded_size = 331};
  EXPECT_EQ(tokenizer.Decode(std::array{a, 320, 330, a}, padded).value(), "aa");
  EXPECT_THAT(tokenizer.Decode(std::array{331}, padded), IsError(kInvalid, "expected 0 to 330"));
  EXPECT_THAT(tokenizer.Decode(std::array{-1}), IsError(kInvalid, "token id -1"));
}

// The text of one added token, in a byte-level vocabulary that has some of the same spellings.
std::string TextOfAdded(const std::string& content) {
  const Tokenizer tokenizer =
      Tokenizer::Parse(
          absl::StrFormat(
              R"({"added_tokens": [{"content": "%s"}], "decoder": {"type": "ByteLevel"},
          "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
          "model": {"type": "BPE", "merges": [["\u0120", "a"]], "vocab":
              {"\u0120": 0, "a": 1, "\u0120a": 2, "\u00f6": 3, "\u00e9t\u00e9": 4, "\u00e4": 5}}})",
              content))
          .value();
  const int32_t id = tokenizer.FindToken(content).value();
  return tokenizer.TokenBytes({&id, 1}, {}).at(0);
}

TEST(TokenizerTest, AnAddedTokenIsItsOwnTextUnlessBpeMakesItToo) {
  for (const char* content : {"\u00fc", "\u00f6", "\u00e9t\u00e9", "\u0120b", "<|caf\u00e9|>"}) {
    EXPECT_EQ(TextOfAdded(content), content);
  }
  EXPECT_EQ(TextOfAdded("\u0120a"), " a");
  EXPECT_EQ(TextOfAdded("\u00e4"), "\xE4");  // Much of Chinese starts with this byte.
}

TEST(TokenizerTest, ASpecialTokenKeepsItsMarksAndAnAddedTokenIsNoByte) {
  const Tokenizer tokenizer =
      Tokenizer::Parse(
          absl::StrReplaceAll(FileOf("llama2"), {{R"("added_tokens":[)", R"("added_tokens":[
          {"content": "<end\u2581of\u2581text>", "special": true},
          {"content": "<0x4a>", "normalized": false}, {"content": "<0x4B>"},)"}}))
          .value();
  const std::array ids = {tokenizer.FindToken("<end\u2581of\u2581text>").value(),
                          tokenizer.FindToken("<0x4a>").value(),
                          tokenizer.FindToken("<0x4B>").value()};
  EXPECT_EQ(tokenizer.Decode(ids).value(), "<end\u2581of\u2581text><0x4a>K");
}

// The tokens' shares of the text, with "/" after each.
std::string Aligned(const Tokenizer& tokenizer, std::string_view text) {
  std::string shares;
  for (const TokenText& share : tokenizer.Align(text, tokenizer.Encode(text).value())) {
    shares += share.bytes + "/";
  }
  return shares;
}

TEST(TokenizerTest, FindsTokensInATextThatTheyDoNotDecodeTo) {
  EXPECT_EQ(Aligned(TokenizerOf("llama2"), "the the"), "/the/ the/");
  EXPECT_EQ(Aligned(TokenizerOf("llama2"), "<s>\n\u2581the <unk>"), "/<s>/\n/\u2581the/ /<unk>/");
  EXPECT_EQ(Aligned(TokenizerOf("llama2_legacy"), " the</s>the"), "// the/</s>/the/");
  EXPECT_EQ(Aligned(TokenizerOf("llama2"), "the\u00fc"), "/the/\xC3/\xBC/");
  EXPECT_EQ(Aligned(TokenizerOf("phi3"), "<|user|>\n\nthe<|end|>\n"),
            "/<|user|>\n\n/the/<|end|>\n/");
}

TEST(TokenizerTest, FindsTokensPastNormalizedDroppedAndUnknownCharacters) {
  const Tokenizer tokenizer = Tokenizer::Parse(R"({
      "normalizer": {"type": "NFKC"}, "decoder": {"type": "Fuse"},
      "pre_tokenizer": {"type": "Split", "pattern": {"String": "-"}, "behavior": "Removed"},
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"end": {"ids": [1]}},
                         "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "end"}}]},
      "model": {"type": "BPE", "unk_token": "?", "fuse_unk": true, "merges": [],
                "vocab": {"?": 0, "f": 1, "i": 2, "\u00e9": 3, "\uAC00": 4}}})")
                                  .value();
  EXPECT_EQ(Aligned(tokenizer, "e\u0301\u00e9\u1100\u1161\u1100\u1161f"),
            "e\u0301/\u00e9/\u1100\u1161/\u1100\u1161/f//");
  EXPECT_EQ(Aligned(tokenizer, "\uFB01--ixyzf"), "/\uFB01--/i/xyz/f//");
  // Only the second letter of this ligature is unknown.
  EXPECT_EQ(Aligned(tokenizer, "fi\uFB02"), "f/i//\uFB02//");
}

// Quadratic time on any of these would take hours.
TEST(TokenizerTest, RoundTripsHugeWords) {
  for (const char* style : {"tiny", "llama3", "qwen2", "llama2"}) {
    const Tokenizer tokenizer = TokenizerOf(style);
    for (const std::string unit : {"a", "the", " ", "\n ", "7", "<|", "\u0316\u0301"}) {
      std::string text = "0";
      while (text.size() < 1 << 19) text += unit;
      text += "x";
      ASSERT_OK_AND_ASSIGN(const auto ids, tokenizer.Encode(text, {.add_special_tokens = false}));
      ASSERT_OK_AND_ASSIGN(std::string decoded, tokenizer.Decode(ids));
      const bool reordered = style == std::string("qwen2") && unit.size() == 4;  // By NFC.
      EXPECT_EQ(decoded.size(), text.size()) << style << " " << unit;
      EXPECT_EQ(decoded == text, !reordered) << style << " " << unit;
    }
  }
}

TEST(TokenizerTest, StopsARegexThatBacktracksWithoutEnd) {
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, SplittingOn("(a|aa)+$"));
  EXPECT_THAT(tokenizer.Encode(std::string(100, 'a') + "b"), IsError(kInvalid, "match limit"));
}

TEST(TokenizerTest, StopsARegexThatRereadsTheTextForEachMatch) {
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer, SplittingOn("[ab]*[bc]|a"));
  EXPECT_OK(tokenizer.Encode(std::string(500, 'a')));
  EXPECT_THAT(tokenizer.Encode(std::string(50'000, 'a')), IsError(kInvalid, "match limit"));
}

TEST(MergeQueueTest, OrdersALongWordAsAShortOne) {
  std::mt19937 random(2);
  MergeQueue heap;
  MergeQueue sweeps;
  heap.Start(1);
  sweeps.Start(1 << 20);
  for (int step = 0; step < 30'000; ++step) {
    if (step < 2000 || (step < 20'000 && random() % 2 == 0)) {
      const MergeQueue::Merge merge{static_cast<uint32_t>(random() % 50),
                                    static_cast<int32_t>(random() % 1000)};
      heap.Push(merge);
      sweeps.Push(merge);
    } else {
      ASSERT_EQ(sweeps.Pop(), heap.Pop());
    }
  }
  EXPECT_EQ(sweeps.Pop(), std::nullopt);
}

}  // namespace
}  // namespace bitsift::text
