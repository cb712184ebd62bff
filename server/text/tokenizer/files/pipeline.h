#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/text/tokenizer/bpe/bpe.h"
#include "server/text/tokenizer/components/added_tokens.h"
#include "server/text/tokenizer/components/normalizer.h"
#include "server/text/tokenizer/components/pre_tokenizer.h"

namespace bitsift::text {

// A tokenizer.json's chain of decoders, in a form that can run a token at a time.
struct DecoderRules {
  struct Replacement {
    std::string from;
    std::string to;
    bool dropped_in_first_token = false;
  };
  enum class Bytes { kNone, kByteLevel, kFallback };

  // Applied in order: `replacements` and `bytes` to each token, and then the stripping of spaces to
  // the whole text.
  std::vector<Replacement> replacements;
  Bytes bytes = Bytes::kNone;
  int64_t leading_spaces_dropped = 0;
};

// All that a tokenizer.json says besides its vocabulary and merges.
struct TokenizerPipeline {
  std::vector<AddedToken> added_tokens;  // Their ids are not yet assigned.
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  BpeOptions bpe;
  // What the post-processor puts around a text.
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  // bitsift's extension, for GGUF: a text or a chat gets `prefix_ids` unless it starts with them.
  // `tokenizers` always adds them to a text, and `transformers` leaves a chat's to the template.
  bool ensures_prefix = false;
  DecoderRules decoder;
};

// A component or option that is not supported is UNIMPLEMENTED, and named.
absl::StatusOr<TokenizerPipeline> ReadPipeline(const Json& settings);

}  // namespace bitsift::text
