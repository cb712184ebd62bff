// Constrained decoding: follows a reply through a grammar, and gives the mask for each next token.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/locks.h"
#include "server/text/grammar/token_trie.h"

namespace bitsift::text::grammar {

// The tokens that may come next, of which there is at least one.
struct TokenMask {
  // Up to this many tokens, a step computes only their rows of the LM head. For more, the whole
  // head is as fast.
  static constexpr int kMostListed = 512;

  std::vector<uint32_t> bits;   // as TokenTrie::Allowed gives them
  std::vector<int32_t> listed;  // the ids in `bits`, ascending; empty if over kMostListed
  // If they all spell the start of one text, the longest that goes no further than that text.
  std::optional<int32_t> forced;
};

// Hears how much memory a language's caches take. Thread-safe.
class CacheMeter {
 public:
  virtual ~CacheMeter() = default;

  // Negative for memory that is freed.
  virtual void Add(int64_t bytes) = 0;

  // Whether caches should stay small for now.
  virtual bool tight() const = 0;
};

// A grammar compiled for a vocabulary, with a cache of token masks that its matchers share.
// Thread-safe.
class Language {
 public:
  // When the states and masks outgrow `cache_bytes`, a new cache replaces the old.
  Language(Grammar grammar, std::shared_ptr<const TokenTrie> tokens, size_t cache_bytes = 8 << 20,
           std::shared_ptr<CacheMeter> meter = nullptr);

  // Whether `text` is the start of a match, and whether it is a whole one. They use no cache, so
  // they never wait for a mask to be built.
  bool MayStartWith(std::string_view text) const;
  bool Matches(std::string_view text) const;

 private:
  friend class Matcher;
  struct Cache;

  const std::shared_ptr<const Grammar> grammar_;
  const std::shared_ptr<const TokenTrie> tokens_;
  const size_t cache_bytes_;
  const std::shared_ptr<CacheMeter> meter_;
  Mutex mutex_;  // also guards every Cache that `cache_` has pointed to
  std::shared_ptr<Cache> cache_ ABSL_GUARDED_BY(mutex_);
};

// One reply's position in a Language. Not thread-safe.
class Matcher {
 public:
  // The most work on new states for one mask: a few tenths of a second.
  static constexpr int64_t kMaxSteps = 1 << 22;

  // With `drops_space`, the first token's leading space is no part of the text. The tokens continue
  // `prefix`, with which the language must be able to start.
  explicit Matcher(std::shared_ptr<Language> language, bool drops_space = false,
                   std::string prefix = {})
      : language_(std::move(language)), drops_space_(drops_space), prefix_(std::move(prefix)) {}

  // Advances past `token`, which the last mask must have allowed. The work is deferred to the next
  // FindMask or BuildMask.
  void Accept(int32_t token) { unread_token_ = token; }

  // The next mask if it is cached and the lock is free, and otherwise null. Never blocks.
  std::shared_ptr<const TokenMask> FindMask();

  // The next mask, computed if need be. Fails if the grammar is too ambiguous, or no token can
  // spell what must come.
  absl::StatusOr<std::shared_ptr<const TokenMask>> BuildMask();

 private:
  // Feeds `unread_token_` to the automaton.
  void CatchUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(language_->mutex_);
  // A first token that loses its space has a mask of its own, kept under a key that is no state.
  State MaskKey() const { return drops_space_ ? -1 : state_; }

  std::shared_ptr<Language> language_;
  bool drops_space_;                        // until the first token is read
  std::string prefix_;                      // until the first mask is built
  std::shared_ptr<Language::Cache> cache_;  // the cache whose automaton `state_` is in
  State state_ = kDead;
  std::optional<int32_t> unread_token_;
};

}  // namespace bitsift::text::grammar
