#include "server/quantize/calibration.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "kernels/random.h"
#include "server/text/chat_json.h"

namespace bitsift::quantizer {
namespace {

struct Passage {
  int64_t line = 0;  // of a record
  std::string text;
  Chat chat;  // in place of the text, if it has messages
};

// A few windows, so that a long text is sampled all through.
void AddPlainText(absl::string_view text, std::vector<Passage>& passages) {
  constexpr size_t kPassageBytes = 16 << 10;
  while (!text.empty()) {
    const absl::string_view most = text.substr(0, 2 * kPassageBytes);
    size_t end = std::min(most.find('\n', kPassageBytes), most.size() - 1) + 1;
    while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;  // the rest of a character
    passages.push_back({.text = std::string(text.substr(0, end))});
    text.remove_prefix(end);
  }
}

// True of an array and of Python's notation too, so that they are refused and not read as prose.
bool StartsAsJson(absl::string_view text) {
  const absl::string_view rest = absl::StripLeadingAsciiWhitespace(text.substr(1));
  return (text[0] == '{' || text[0] == '[') && !rest.empty() &&
         absl::StrContains("\"'{", rest[0]) && !absl::StartsWith(text, "{{");
}

absl::Status AddRecord(absl::string_view line, int64_t number, std::vector<Passage>& passages) {
  if (line.front() != '{' || line.back() != '}') {
    return Invalid(
        "expected one whole JSON object on each line, as the file is named or starts like JSON");
  }
  ASSIGN_OR_RETURN(const OrderedJson record, ParseOrderedJsonObject({line.data(), line.size()}));
  absl::Status status;
  const JsonFields fields(record, status);
  if (fields.Find("messages") != nullptr) {
    Chat chat = ReadChat(fields);
    if (!chat.messages.empty()) passages.push_back({.line = number, .chat = std::move(chat)});
    return status;
  }
  if (!record.contains("text")) return Invalid("expected \"text\" or \"messages\"");
  const std::string text = fields.Get<std::string>("text").value_or("");
  if (!text.empty()) AddPlainText(text + "\n\n", passages);
  return status;
}

absl::StatusOr<std::vector<Passage>> SplitPassages(absl::string_view text, bool is_json_lines) {
  std::vector<Passage> passages;
  const absl::string_view content = absl::StripAsciiWhitespace(text);
  if (content.empty()) return passages;
  if (!is_json_lines && !StartsAsJson(content)) {
    AddPlainText(content, passages);
    return passages;
  }
  int64_t number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty()) continue;
    RETURN_IF_ERROR(
        WithContext(AddRecord(line, number, passages), absl::StrFormat("line %d", number)));
  }
  return passages;
}

absl::StatusOr<std::vector<int32_t>> TokensOf(const Passage& passage, const ModelText& model) {
  if (passage.chat.messages.empty()) {
    return model.tokenizer().Encode(passage.text, {.add_special_tokens = false});
  }
  absl::StatusOr<std::vector<int32_t>> tokens = model.EncodeChat(passage.chat);
  RETURN_IF_ERROR(WithContext(tokens.status(), absl::StrFormat("line %d", passage.line)));
  return tokens;
}

}  // namespace

absl::StatusOr<Calibration> MakeCalibration(std::string_view text, const ModelText& model,
                                            const CalibrationOptions& options) {
  ASSIGN_OR_RETURN(std::vector<Passage> passages,
                   SplitPassages({text.data(), text.size()}, options.is_json_lines));
  const int64_t most_held_out = int64_t{options.held_out_windows} * options.window;
  const int64_t wanted = options.tokens + most_held_out;
  std::vector<int32_t> tokens;
  for (size_t i = 0; i < passages.size() && std::ssize(tokens) < wanted; ++i) {
    std::swap(passages[i], passages[i + RandomBits(options.seed, i) % (passages.size() - i)]);
    ASSIGN_OR_RETURN(const std::vector<int32_t> more, TokensOf(passages[i], model));
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
  if (tokens.size() < 2) return Invalid("expected text, but it has %d tokens", tokens.size());

  const int64_t held_out =
      std::ssize(tokens) >= wanted
          ? most_held_out
          : std::min(most_held_out,
                     std::max(std::ssize(tokens) / 8, std::ssize(tokens) - options.tokens));
  const std::span<const int32_t> prefix = model.tokenizer().prefix_ids();
  const std::span<const int32_t> all(tokens);
  return Calibration{
      CutWindows(all.first(all.size() - held_out), {prefix, options.window, options.tokens}),
      JoinWindows(CutWindows(all.last(held_out), {prefix, options.window, held_out}))};
}

}  // namespace bitsift::quantizer
