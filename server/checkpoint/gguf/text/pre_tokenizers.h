// A GGUF file does not say how its byte-level BPE splits text into words. It has only a name,
// `tokenizer.ggml.pre`, for the rules of the tokenizer that it was converted from.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift {

// In place of a regular expression: each numeral is a word.
inline constexpr std::string_view kEachDigit = "digits";

struct GgufPreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string_view> splits;  // regular expressions, applied in turn
  bool nfc = false;
  bool ignore_merges = false;  // a word that is a token needs no merging
  bool adds_bos = false;       // unless the file says otherwise
};

// A name that we do not know is UNIMPLEMENTED.
absl::StatusOr<const GgufPreTokenizer*> FindGgufPreTokenizer(const GgufMetadata& metadata,
                                                             const GgufVocabulary& vocabulary);

}  // namespace bitsift
