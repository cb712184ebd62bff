// Users' text: UTF-8, the fixtures' tokenizers, and streaming up to a stop string. An input is a
// text, and each further section is a stop string.

#include <algorithm>

#include "base/utf8.h"
#include "server/text/model_text.h"
#include "server/text/stop_filter.h"
#include "server/text/text_stream.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

using Ids = std::vector<int32_t>;
using Stops = std::vector<std::string>;

struct Style {
  std::string name;
  ModelText text;
};

const std::vector<Style>& Styles() {
  static const std::vector<Style> styles = [] {
    std::vector<Style> all;
    for (const std::string& folder : ListFixtures("text")) {
      all.push_back({folder, ModelText::Parse({.files = ReadFixture(folder)}).value()});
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
    const Character character = CharacterAt(bytes, at);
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

void CheckAnyCut(const std::string& text, const Stops& stops, Dice& dice) {
  StopFilter filter(stops);
  std::string sent;
  for (size_t taken = 0; taken < text.size();) {
    const std::string piece = text.substr(taken, dice.Below(9));
    sent += filter.Push(piece);
    taken += piece.size();
    // Only the start of a stop string may wait.
    const std::string_view held = std::string_view(text).substr(sent.size(), taken - sent.size());
    const auto starts_so = [&](const std::string& stop) { return stop.starts_with(held); };
    REQUIRE(filter.stopped() || held.empty() || std::ranges::any_of(stops, starts_so));
  }
  const std::optional<size_t> stop = FindStop(text, stops);
  REQUIRE(filter.stopped() == stop.has_value());
  REQUIRE(sent + filter.Flush() == text.substr(0, stop.value_or(text.size())));
}

void CheckStream(const Tokenizer& tokenizer, const Ids& ids, const Stops& stops, bool skip) {
  absl::StatusOr<TextStream> stream =
      TextStream::Create(tokenizer, {.stop = stops, .skip_special_tokens = skip});
  REQUIRE(Accepted(stream) == std::ranges::none_of(stops, [](const std::string& stop) {
            return FindInvalidUtf8(stop).has_value();
          }));
  if (!stream.ok()) return;
  std::string sent;
  for (const int32_t id : ids) {
    const std::string chunk = stream->Push(id).text;
    REQUIRE(!FindInvalidUtf8(chunk));
    sent += chunk;
  }
  const TextStream::Chunk last = stream->Flush();
  const std::string whole = tokenizer.Decode(ids, {.skip_special_tokens = skip}).value();
  const std::optional<size_t> stop = FindStop(whole, stops);
  REQUIRE(last.stopped == stop.has_value() && !FindInvalidUtf8(whole));
  REQUIRE(sent + last.text == whole.substr(0, stop.value_or(whole.size())));
}

Ids ControlTokens(const ModelText& model, const std::string& message) {
  Ids ids = model.EncodeChat({.messages = {{"user", message}}}).value();
  std::erase_if(ids, [&](int32_t id) {
    return model.tokenizer().Decode({&id, 1}, {.skip_special_tokens = true}).value() ==
           model.tokenizer().Decode({&id, 1}).value();
  });
  return ids;
}

void CheckStyle(const Style& style, const std::string& text, const Stops& stops, Dice& dice) {
  const Tokenizer& tokenizer = style.text.tokenizer();
  Ids ids = tokenizer.Encode(text, {.add_special_tokens = false}).value();
  // The others normalize text, or add and drop spaces.
  if (style.name == "text/tiny" || style.name == "text/llama3" || style.name == "text/tekken") {
    REQUIRE(tokenizer.Decode(ids).value() == text);
  }
  if (style.text.chat_status().ok() && dice.Below(4) == 0) {
    REQUIRE(ControlTokens(style.text, text) == ControlTokens(style.text, "a"));
  }
  // A model may write any token, also in the middle of a character.
  for (size_t strays = dice.Below(4); strays > 0 && !ids.empty(); --strays) {
    const auto stray = static_cast<int32_t>(dice.Below(tokenizer.size()));
    ids[dice.Below(ids.size())] = stray;
  }
  CheckStream(tokenizer, ids, stops, /*skip=*/dice.Below(2) == 0);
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
  CheckAnyCut(bytes, stops, dice);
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
  };
}

}  // namespace

const Target kText = {"text", TryText, TextExamples, R"(
    <|endoftext|> <|im_start|> <|im_end|> <|begin_of_text|> <|eot_id|> <s> </s> <unk> <bos> <eos>
    <start_of_turn> <|end|> <|user|> <think> </think> [INST] [/INST] <0x41> 's 'LL the 123)"};

}  // namespace bitsift::fuzz
