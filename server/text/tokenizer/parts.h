#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/text/tokenizer/bpe/bpe.h"
#include "server/text/tokenizer/components/added_tokens.h"
#include "server/text/tokenizer/files/pipeline.h"
#include "server/text/tokenizer/tokenizer.h"

namespace bitsift::text {

struct Tokenizer::Parts {
  TokenizerPipeline pipeline;
  Bpe bpe;
  int32_t size = 0;
  absl::flat_hash_map<std::string, int32_t> added_ids;
  // By id. The content of a `normalized` token has passed the normalizer.
  absl::flat_hash_map<int32_t, AddedToken> added_tokens;
  // The added tokens that BPE can produce too. Their content is in the vocabulary's alphabet, with
  // byte-level characters or metaspaces, and not plain text.
  absl::flat_hash_set<int32_t> added_bpe_tokens;
  AddedTokenMatcher raw_matcher;
  AddedTokenMatcher normalized_matcher;
  mutable int64_t encoded_texts = 0;  // only through std::atomic_ref
};

}  // namespace bitsift::text
