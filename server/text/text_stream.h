#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/text/tokenizer.h"

namespace bitsift {

struct TextStreamOptions {
  // The tokens that the output continues. SentencePiece drops the space before the first word of a
  // text, but not before the first word that follows a prompt.
  std::span<const int32_t> prompt;
  // The output ends before the first of these to be completed.
  std::span<const std::string> stop;
  bool skip_special_tokens = true;
  // If set, the text is what Tokenizer::TokenBytes gives with these tokens shown.
  std::optional<std::span<const int32_t>> exact_with;
};

// Turns the tokens of one reply into text as they come. Each chunk is whole, valid UTF-8 that holds
// no part of the stop string, and the chunks add up to what Tokenizer::Decode gives. Time is linear
// in the output, whatever the stop strings. Not thread-safe.
class TextStream {
 public:
  // For all the stop strings of a stream together.
  static constexpr size_t kMaxStopBytes = size_t{64} << 10;

  struct Chunk {
    std::string text;      // Safe to send; often empty.
    bool stopped = false;  // A stop string ended the output. Later chunks are empty.
  };

  // Keeps no reference to its arguments. A stop string that is empty or not UTF-8, or more than
  // kMaxStopBytes of them, is INVALID_ARGUMENT.
  static absl::StatusOr<TextStream> Create(const Tokenizer& tokenizer,
                                           const TextStreamOptions& options = {});

  TextStream(TextStream&&) noexcept;
  TextStream& operator=(TextStream&&) noexcept;
  ~TextStream();

  // An id that the tokenizer lacks, as in a padded vocabulary, gives no text.
  Chunk Push(int32_t id);

  // Ends the output, and returns all that was held back.
  Chunk Flush();

 private:
  struct State;

  explicit TextStream(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace bitsift
