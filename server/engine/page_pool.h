#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/operations.h"

namespace bitsift {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// The parent of a sequence's first page. Keys and values depend on the precision and the LongRoPE
// factors that made them, so each pair has a tree of prefixes to itself, for each tenant.
constexpr PageId RootOf(Precision precision, bool short_rope, int32_t tenant) {
  return kNoPage - 4 * tenant - (short_rope ? 2 : 0) - (precision == Precision::kFull ? 0 : 1);
}

using PageTokens = std::span<const int32_t, kPageTokens>;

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

  // Takes the cached page that follows `parent` (a root at the start) with `tokens`, if any.
  std::optional<PageId> Share(PageId parent, PageTokens tokens);

  // Caches a page from Allocate that is now full. Share must have found none like it.
  void Publish(PageId page, PageId parent, PageTokens tokens);

  void Release(PageId page);

 private:
  using Key = std::pair<PageId, std::array<int32_t, kPageTokens>>;

  struct Page {
    int holders = 0;
    std::optional<Key> key;  // if cached
    // Its neighbours in the order of eviction, while it is cached and has no holders.
    PageId older = kNoPage;
    PageId newer = kNoPage;
  };

  static Key MakeKey(PageId parent, PageTokens tokens);
  void AddEvictable(PageId id);
  void RemoveEvictable(PageId id);

  std::vector<Page> pages_;
  std::vector<PageId> free_;
  absl::flat_hash_map<Key, PageId> cache_;
  PageId oldest_ = kNoPage;
  PageId newest_ = kNoPage;
  int evictable_ = 0;
};

}  // namespace bitsift
