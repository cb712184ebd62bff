#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bitsift {

// A tokenizer.json's chain of decoders, in a form that can run a token at a time.
struct DecoderRules {
  struct Replacement {
    std::string from;
    std::string to;
    bool dropped_in_first_token = false;
  };
  enum class Bytes { kNone, kByteLevel, kFallback };

  // These apply in order: the first two to each token, and the last to the whole text.
  std::vector<Replacement> replacements;
  Bytes bytes = Bytes::kNone;
  int64_t leading_spaces_dropped = 0;
};

}  // namespace bitsift
