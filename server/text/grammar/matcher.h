// Follows a reply through a grammar, a token at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/grammar/token_trie.h"

namespace bitsift::grammar {

// The tokens that may come next. It has at least one.
struct TokenMask {
  // A step decodes only the rows of these tokens; for more, the whole head is as fast.
  static constexpr int kMostListed = 512;

  std::vector<uint32_t> bits;   // as TokenTrie::Allowed gives them
  std::vector<int32_t> listed;  // the same, ascending; empty if they are too many
};

// A grammar over a vocabulary, with the masks that its replies have needed. Thread-safe.
class Language {
 public:
  // When its states and masks pass `cache_bytes`, it starts afresh.
  Language(Grammar grammar, std::shared_ptr<const TokenTrie> tokens, size_t cache_bytes = 8 << 20);

 private:
  friend class Matcher;
  struct Cache;

  const std::shared_ptr<const Grammar> grammar_;
  const std::shared_ptr<const TokenTrie> tokens_;
  const size_t cache_bytes_;
  std::mutex mutex_;  // guards the pointer below, and every cache that it has pointed to
  std::shared_ptr<Cache> cache_;
};

// One thread at a time may use it.
class Matcher {
 public:
  // The most work on new states for one mask: a few tenths of a second.
  static constexpr int64_t kMaxSteps = 1 << 22;

  // With `drops_space`, the first token's leading space is no part of the text.
  explicit Matcher(std::shared_ptr<Language> language, bool drops_space = false)
      : language_(std::move(language)), drops_space_(drops_space) {}

  // The last mask must have allowed the token. The work waits for the next mask.
  void Accept(int32_t token) { unread_token_ = token; }

  // Null unless it is known already. It never waits.
  std::shared_ptr<const TokenMask> FindMask();

  // Fails if the grammar is too ambiguous, or no token can spell what must come.
  absl::StatusOr<std::shared_ptr<const TokenMask>> BuildMask();

 private:
  void CatchUp();
  // A first token that loses its space has a mask of its own, kept under a key that is no state.
  State MaskKey() const { return drops_space_ ? -1 : state_; }

  std::shared_ptr<Language> language_;
  bool drops_space_;                        // until the first token is read
  std::shared_ptr<Language::Cache> cache_;  // the one that `state_` belongs to
  State state_ = kDead;
  std::optional<int32_t> unread_token_;
};

}  // namespace bitsift::grammar
