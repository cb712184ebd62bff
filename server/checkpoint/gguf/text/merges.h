// The merges of a GGUF file's tokenizer, as tokenizer.json lists them.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/gguf/metadata.h"
#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift::checkpoint {

// The metaspace, which SentencePiece writes for a space.
inline constexpr std::string_view kMetaspace = "\u2581";

struct BpeMerge {
  std::string_view left;
  std::string_view right;
};

// The merges that the file lists, for byte-level BPE.
absl::StatusOr<std::vector<BpeMerge>> ReadMerges(const GgufMetadata& metadata);

// SentencePiece lists no merges: it joins the neighbours that make the token with the best score.
// So the result is every way to make a token of two others, in the order of that token's score.
absl::StatusOr<std::vector<BpeMerge>> MergesFromScores(const GgufMetadata& metadata,
                                                       const GgufVocabulary& vocabulary);

}  // namespace bitsift::checkpoint
