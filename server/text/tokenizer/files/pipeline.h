#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/text/tokenizer/added_tokens.h"
#include "server/text/tokenizer/bpe/bpe.h"
#include "server/text/tokenizer/decoder_rules.h"
#include "server/text/tokenizer/normalizer.h"
#include "server/text/tokenizer/pre_tokenizer.h"

namespace bitsift {

// All that a tokenizer.json says besides its vocabulary and merges.
struct Pipeline {
  std::vector<AddedToken> added_tokens;  // Their ids are not yet assigned.
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  BpeOptions bpe;
  // What the post-processor puts around a text.
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  // Ours, for GGUF: a text or a chat gets the prefix unless it starts with it. `tokenizers` always
  // adds it to a text, and `transformers` leaves a chat's to the template.
  bool ensures_prefix = false;
  DecoderRules decoder;
};

// A component or option that is not supported is UNIMPLEMENTED, and named.
absl::StatusOr<Pipeline> ReadPipeline(const Json& settings);

}  // namespace bitsift
