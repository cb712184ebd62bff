#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/text/tokenizer/bpe/merge_queue.h"
#include "server/text/tokenizer/bpe/vocabulary.h"

namespace bitsift::text {

struct BpeOptions {
  bool byte_level = false;     // A word starts as its bytes, and not as its characters.
  bool byte_fallback = false;  // A character with no token becomes <0xNN> tokens.
  bool ignore_merges = false;  // A word that is a token needs no merging.
  bool fuse_unknown = false;   // A run of unknown characters is one unknown token.
  std::string unknown_token;   // Without one, unknown characters are dropped.
};

// Byte-pair encoding of one word at a time, in O(n log n).
class Bpe {
 public:
  // Memory that one thread reuses from word to word.
  class Workspace {
    friend class Bpe;

    // A node of a linked list. -1 is no neighbour.
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
      uint32_t rank;  // Of the merge with the next symbol.
    };

    std::vector<Symbol> symbols_;
    MergeQueue queue_;
  };

  // `merges` holds the left and then the right token of each merge, by rank. No merge ever produces
  // one of `special_ids`, so marked text cannot become a control token by way of BPE.
  static absl::StatusOr<Bpe> Create(BpeVocabulary vocabulary, const StringList& merges,
                                    BpeOptions options, absl::flat_hash_set<int32_t> special_ids);

  const BpeVocabulary& vocabulary() const { return vocabulary_; }
  std::optional<int32_t> unknown_id() const { return unknown_id_; }

  // The members of `ids` that Encode can produce.
  absl::flat_hash_set<int32_t> FindReachable(const absl::flat_hash_set<int32_t>& ids) const;

  // Appends the tokens of a word of valid UTF-8 to `ids`.
  void Encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const;

 private:
  static constexpr uint32_t kNoMerge = UINT32_MAX;

  Bpe() = default;

  absl::Status AddMerges(const StringList& merges);
  std::optional<int32_t> FindOrdinary(std::string_view token) const;
  void AppendUnmerged(std::string_view word, std::vector<int32_t>& ids) const;
  void OfferMerge(int32_t position, Workspace& workspace) const;
  void MergeAll(Workspace& workspace) const;

  BpeVocabulary vocabulary_;
  BpeOptions options_;
  absl::flat_hash_set<int32_t> special_ids_;
  std::optional<int32_t> unknown_id_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, uint32_t> ranks_;
  std::vector<int32_t> merged_ids_;  // By rank.
};

}  // namespace bitsift::text
