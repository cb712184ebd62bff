// A GGUF file does not store the pre-tokenizer of its byte-level BPE. It has only a name for it,
// `tokenizer.ggml.pre`, which is looked up in a table here.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift::checkpoint {

// Stands in `splits` for the Digits pre-tokenizer, which makes each numeral a word.
inline constexpr std::string_view kEachDigit = "digits";
// Stands in `splits` for a cut before each run of line ends.
inline constexpr std::string_view kBeforeLineEnds = "line ends";

struct GgufPreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string_view> splits;  // regular expressions, applied in turn
  bool nfc = false;
  bool ignore_merges = false;  // a word that is a token needs no merging
  bool adds_bos = false;       // unless the file says otherwise
};

// A name that we do not know is UNIMPLEMENTED.
absl::StatusOr<GgufPreTokenizer> FindGgufPreTokenizer(const GgufMetadata& metadata,
                                                      const GgufVocabulary& vocabulary);

}  // namespace bitsift::checkpoint
