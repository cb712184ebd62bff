#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/operations.h"
#include "server/engine/request/tenant.h"

namespace bitsift {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// What a full page holds follows from this alone.
struct PageKey {
  PageId parent = kNoPage;  // the page before it, or a root
  std::array<int32_t, kPageTokens> tokens = {};
  Tenant tenant = {};

  bool operator==(const PageKey&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const PageKey& key) {
    return Hash::combine(std::move(hash), key.parent, key.tokens, key.tenant);
  }
};

// The parent of a sequence's first page. Keys and values depend on the precision and the LongRoPE
// factors that made them, so each pair has a tree of prefixes to itself.
constexpr PageId RootOf(Precision precision, bool short_rope) {
  return kNoPage - (short_rope ? 2 : 0) - (precision == Precision::kFull ? 0 : 1);
}

constexpr int PagesFor(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// Hands out the pages of a KV cache, and remembers the full ones as a tree of prefixes.
//
// A cached page is known by its parent's id and its own tokens, which is exact as long as no parent
// is evicted before its child. Eviction takes the page that was released longest ago, so callers
// see to that by holding a page's parent for as long as they hold the page.
class PagePool {
 public:
  explicit PagePool(int pages);

  int cached() const { return evictable_; }  // and held by nobody
  int available() const { return static_cast<int>(free_.size()) + evictable_; }
  int used() const { return static_cast<int>(pages_.size()) - available(); }

  // Takes a page to write, evicting one if none is free. One must be available.
  PageId Allocate();

  // Takes the cached page with this key, if any.
  std::optional<PageId> Share(const PageKey& key);

  // Caches a page from Allocate that is now full. Share must have found none like it.
  void Publish(PageId page, const PageKey& key);

  void Release(PageId page);

 private:
  struct Page {
    int holders = 0;
    std::optional<PageKey> key;  // if cached
    // Its neighbours in the order of eviction, while it is cached and has no holders.
    PageId older = kNoPage;
    PageId newer = kNoPage;
  };

  void AddEvictable(PageId id);
  void RemoveEvictable(PageId id);

  std::vector<Page> pages_;
  std::vector<PageId> free_;
  absl::flat_hash_map<PageKey, PageId> cache_;
  PageId oldest_ = kNoPage;
  PageId newest_ = kNoPage;
  int evictable_ = 0;
};

}  // namespace bitsift
