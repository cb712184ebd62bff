#include "server/text/text_stream.h"

#include "base/status.h"
#include "base/utf8.h"
#include "server/text/stop_filter.h"
#include "server/text/tokenizer/detokenizer.h"

namespace bitsift {

// Stop strings are valid UTF-8, so the filter cuts the text only between characters.
struct TextStream::State {
  Detokenizer detokenizer;
  StopFilter filter;
};

absl::StatusOr<TextStream> TextStream::Create(const Tokenizer& tokenizer,
                                              const TextStreamOptions& options) {
  size_t bytes = 0;
  for (size_t i = 0; i < options.stop.size(); ++i) {
    const std::string& stop = options.stop[i];
    bytes += stop.size();
    if (bytes > kMaxStopBytes) {
      return Invalid("the stop strings must have at most %d bytes together", kMaxStopBytes);
    }
    if (stop.empty()) return Invalid("stop string %d is empty", i);
    if (FindInvalidUtf8(stop)) return Invalid("stop string %d is not valid UTF-8", i);
  }
  Detokenizer detokenizer(tokenizer, options.skip_special_tokens, options.prompt);
  if (options.exact_with) detokenizer.ShowExactly(*options.exact_with);
  return TextStream(
      std::make_unique<State>(State{std::move(detokenizer), StopFilter(options.stop)}));
}

TextStream::TextStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
TextStream::TextStream(TextStream&&) noexcept = default;
TextStream& TextStream::operator=(TextStream&&) noexcept = default;
TextStream::~TextStream() = default;

TextStream::Chunk TextStream::Push(int32_t id) {
  std::string text;
  state_->detokenizer.Push(id, text);
  text = state_->filter.Push(text);
  return {std::move(text), state_->filter.stopped()};
}

TextStream::Chunk TextStream::Flush() {
  std::string text;
  state_->detokenizer.Flush(text);
  text = state_->filter.Push(text);
  text += state_->filter.Flush();
  return {std::move(text), state_->filter.stopped()};
}

}  // namespace bitsift
