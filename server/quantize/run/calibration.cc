#include "server/quantize/run/calibration.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "kernels/random.h"
#include "server/records/record_tokens.h"

namespace bitsift::quantizer {
namespace {

struct Passage {
  std::string text;
  const records::Record* chat = nullptr;  // in place of the text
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

std::vector<Passage> SplitPassages(std::span<const records::Record> records) {
  std::vector<Passage> passages;
  for (const records::Record& record : records) {
    if (record.is_chat()) {
      passages.push_back({.chat = &record});
    } else if (record.place.line == 0) {
      AddPlainText(absl::StripAsciiWhitespace(record.text), passages);
    } else {
      AddPlainText(record.text + std::string(records::kRecordSeparator), passages);
    }
  }
  return passages;
}

}  // namespace

absl::StatusOr<Calibration> MakeCalibration(std::span<const records::Record> records,
                                            const text::ModelText& model,
                                            const CalibrationOptions& options) {
  std::vector<Passage> passages = SplitPassages(records);
  const int64_t most_held_out = int64_t{options.held_out_windows} * options.window;
  const int64_t wanted = options.tokens + most_held_out;
  records::ChatRecordEncoder chats(model);
  std::vector<int32_t> tokens;
  for (size_t i = 0; i < passages.size() && std::ssize(tokens) < wanted; ++i) {
    std::swap(passages[i], passages[i + RandomBits(options.seed, i) % (passages.size() - i)]);
    const Passage& passage = passages[i];
    ASSIGN_OR_RETURN(const std::vector<int32_t> more,
                     passage.chat != nullptr
                         ? chats.Encode(*passage.chat)
                         : model.tokenizer().Encode(passage.text, {.add_special_tokens = false}));
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
  std::vector<std::string> notes;
  RETURN_IF_ERROR(chats.Finish(!tokens.empty(), notes));
  if (tokens.size() < 2) return Invalid("expected text, but it has %d tokens", tokens.size());

  const int64_t held_out =
      std::ssize(tokens) >= wanted
          ? most_held_out
          : std::min(most_held_out,
                     std::max(std::ssize(tokens) / 8, std::ssize(tokens) - options.tokens));
  const std::span<const int32_t> prefix = model.tokenizer().prefix_ids();
  const std::span<const int32_t> all(tokens);
  return Calibration{
      eval::CutWindows(all.first(all.size() - held_out), {prefix, options.window, options.tokens}),
      eval::JoinWindows(eval::CutWindows(all.last(held_out), {prefix, options.window, held_out})),
      std::move(notes)};
}

}  // namespace bitsift::quantizer
