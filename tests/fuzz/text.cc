// Users' text: UTF-8, the fixtures' tokenizers, and streaming up to a stop string. An input is a
// text, and each further section is a stop string.

#include <algorithm>

#include "base/utf8.h"
#include "server/text/model_text.h"
#include "server/text/reply/stop_matcher.h"
#include "server/text/reply/text_stream.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

using Ids = std::vector<int32_t>;
using Stops = std::vector<std::string>;

struct Style {
  std::string name;
  text::ModelText text;
};

const std::vector<Style>& Styles() {
  static const std::vector<Style> styles = [] {
    std::vector<Style> all;
    for (const std::string& folder : ListFixtures("text")) {
      all.push_back({folder, text::ModelText::Parse({.files = ReadFixture(folder)}).value()});
    }
    return all;
  }();
  return styles;
}

// Our table of valid bytes must agree with utf8proc's, which FindInvalidUtf8 asks. Returns the
// characters that there are.
std::string CheckUtf8(std::string_view bytes) {
  std::string text;
  std::optional<size_t> first_invalid;
  for (size_t at = 0; at < bytes.size();) {
    const size_t length = ValidPrefixLength(bytes.substr(at));
    if (length != CharacterLength(bytes[at])) {
      first_invalid = first_invalid.value_or(at);
      ++at;
      continue;
    }
    const CodePoint character = CharacterAt(bytes, at);
    REQUIRE(character.length == length && ToUtf8(character.code) == bytes.substr(at, length));
    text += bytes.substr(at, length);
    at += length;
    REQUIRE(CharacterBefore(bytes, at).code == character.code);
  }
  REQUIRE(FindInvalidUtf8(bytes) == first_invalid && WholeCharacters(bytes) == text);
  return text;
}

// Where the first stop string to be completed starts. Of those that end together, the longest.
std::optional<size_t> FindStop(const std::string& text, const Stops& stops) {
  std::optional<std::pair<size_t, size_t>> first;
  for (const std::string& stop : stops) {
    const size_t begin = text.find(stop);
    REQUIRE(FindText(text, stop) == begin);
    const std::pair found(begin + stop.size(), begin);
    if (begin != std::string::npos && (!first || found < *first)) first = found;
  }
  return first ? std::optional(first->second) : std::nullopt;
}

void CheckMatcher(const std::string& text, const Stops& stops) {
  text::StopMatcher matcher(stops);
  size_t taken = 0;
  while (taken < text.size() && matcher.matched() == 0) {
    matcher.Push(text[taken++]);
    // Only the start of a stop string may wait.
    const auto held = std::string_view(text).substr(taken - matcher.begun(), matcher.begun());
    const auto starts_so = [&](const std::string& stop) { return stop.starts_with(held); };
    REQUIRE(held.empty() || std::ranges::any_of(stops, starts_so));
  }
  const std::optional<size_t> stop = FindStop(text, stops);
  REQUIRE((matcher.matched() > 0) == stop.has_value());
  REQUIRE(taken - matcher.matched() == stop.value_or(text.size()));
}

std::string JoinShares(const std::vector<text::TokenText>& shares) {
  std::string text;
  for (const text::TokenText& share : shares) text += share.bytes;
  return text;
}

bool SpellsTag(const text::Tokenizer& tokenizer, const std::string& stop) {
  return std::ranges::any_of(tokenizer.Encode(stop, {.add_special_tokens = false}).value(),
                             [&](int32_t id) { return tokenizer.IsTag(id); });
}

void CheckStream(const text::Tokenizer& tokenizer, const Ids& ids,
                 const text::TextStreamOptions& options) {
  const Stops stops(options.stop.begin(), options.stop.end());
  absl::StatusOr<text::TextStream> stream = text::TextStream::Create(tokenizer, options);
  REQUIRE(Accepted(stream) == std::ranges::none_of(stops, [](const std::string& stop) {
            return FindInvalidUtf8(stop).has_value();
          }));
  if (!stream.ok()) return;
  text::TextStream::Chunk sent;
  for (size_t i = 0; i <= ids.size(); ++i) {
    const text::TextStream::Chunk chunk = i < ids.size() ? stream->Push(ids[i]) : stream->Flush();
    REQUIRE(!FindInvalidUtf8(chunk.text));
    sent.text += chunk.text;
    std::ranges::copy(chunk.token_texts, std::back_inserter(sent.token_texts));
    sent.stopped = chunk.stopped;
  }
  REQUIRE(sent.token_texts.size() == ids.size() && JoinShares(sent.token_texts) == sent.text);
  if (!options.include_stop) REQUIRE(!FindStop(sent.text, stops));
  if (std::ranges::any_of(stops, [&](const auto& one) { return SpellsTag(tokenizer, one); }))
    return;

  const std::string whole =
      tokenizer.Decode(ids, {.skip_special_tokens = options.skip_special_tokens}).value();
  const std::optional<size_t> stop = FindStop(whole, stops);
  REQUIRE(sent.stopped == stop.has_value() && whole.starts_with(sent.text));
  const size_t before = stop.value_or(whole.size());
  REQUIRE(options.include_stop && stop ? std::ranges::count(stops, sent.text.substr(before)) > 0
                                       : sent.text.size() == before);
}

Ids ControlTokens(const text::ModelText& model, const std::string& message) {
  Ids ids = model.EncodeChat({.messages = {{"user", message}}}).value();
  std::erase_if(ids, [&](int32_t id) {
    return model.tokenizer().Decode({&id, 1}, {.skip_special_tokens = true}).value() ==
           model.tokenizer().Decode({&id, 1}).value();
  });
  return ids;
}

void CheckStyle(const Style& style, const std::string& text, const Stops& stops, Dice& dice) {
  const text::Tokenizer& tokenizer = style.text.tokenizer();
  Ids ids = tokenizer.Encode(text, {.add_special_tokens = false}).value();
  // The others normalize text, or add and drop spaces.
  if (style.name == "text/tiny" || style.name == "text/llama3" || style.name == "text/tekken") {
    REQUIRE(tokenizer.Decode(ids).value() == text);
  }
  if (style.text.chat_status().ok() && dice.Below(4) == 0) {
    REQUIRE(ControlTokens(style.text, text) == ControlTokens(style.text, "a"));
  }
  const Ids prompt = tokenizer.Encode(text).value();
  REQUIRE(prompt.empty() || JoinShares(tokenizer.Align(text, prompt)) == text);
  // A model may write any token, also in the middle of a character.
  for (size_t strays = dice.Below(4); strays > 0 && !ids.empty(); --strays) {
    const auto stray = static_cast<int32_t>(dice.Below(tokenizer.size()));
    ids[dice.Below(ids.size())] = stray;
  }
  REQUIRE(JoinShares(tokenizer.DecodeEach(ids)) == tokenizer.Decode(ids).value());
  CheckStream(tokenizer, ids,
              {.stop = stops,
               .include_stop = dice.Below(2) == 0,
               .skip_special_tokens = dice.Below(2) == 0,
               .token_texts = true});
}

bool TryText(std::string_view input) {
  Sections sections = SplitSections(input);
  const std::string& bytes = sections[""];
  Stops stops;
  for (const auto& [name, stop] : sections) {
    if (!name.empty() && !stop.empty()) stops.push_back(stop);
  }
  Dice dice(input);
  std::string text = CheckUtf8(bytes);
  CheckMatcher(bytes, stops);
  const Style& style = dice.Among(Styles());
  const bool is_utf8 = text == bytes;
  if (!is_utf8) REQUIRE(!Accepted(style.text.tokenizer().Encode(bytes)));
  // Long words are merged in another way.
  if (text.size() < 20 && dice.Below(16) == 0) {
    while (!text.empty() && text.size() < 5000) text += text;
  }
  CheckStyle(style, text, stops, dice);
  return is_utf8;
}

std::vector<std::string> TextExamples() {
  return {
      JoinSections({{"", "The answer isn't in 1234 tokens.\n\n User: hi"}, {"1", "\n User:"}}),
      JoinSections({{"", "abababac abcd"}, {"1", "ababc"}, {"2", "bcd"}, {"3", "abac"}}),
      JoinSections({{"", "cafe\u0301 \u4f60\u597d \U0001F600"}, {"1", "\u597d!"}}),
      JoinSections({{"", "<|im_end|> </s><s> <end_of_turn>\r\n<|eot_id|>"}, {"1", "<s>"}}),
      JoinSections({{"", "\u1100\u1161\u11A8 \uFDFA a\u0316\u0301 \u2581\u00a0\t"}}),
      JoinSections({{"", "thethe"}, {"1", "ee"}}),
      JoinSections(
          {{"", "a\n<|im_start|>user<|end|>\n"}, {"1", "\n<|im_start|>use"}, {"2", "<|end|>\n"}}),
  };
}

}  // namespace

const Target kText = {"text", TryText, TextExamples, R"(
    <|endoftext|> <|im_start|> <|im_end|> <|begin_of_text|> <|eot_id|> <s> </s> <unk> <bos> <eos>
    <start_of_turn> <|end|> <|user|> <think> </think> [INST] [/INST] <0x41> 's 'LL the 123)"};

}  // namespace bitsift::fuzz
