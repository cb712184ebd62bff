// What `eval` and `quantize` share: reading a text, and printing how a model scored on it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/quantize/evaluate.h"
#include "server/text/tokenizer.h"

namespace bitsift {

// UTF-8 whose lines all end in "\n".
absl::StatusOr<std::string> ReadText(const std::string& path);

// Windows of `width` tokens, end to end, that each start as a prompt does. Errors name `path`,
// where the text came from.
absl::StatusOr<std::vector<int32_t>> TokenizeToScore(const Tokenizer& tokenizer,
                                                     const std::string& path,
                                                     const std::string& text, int width);

void PrintScores(const Evaluation& result);

}  // namespace bitsift
