#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace bitsift::engine {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// Hands out page ids and counts their holders. A cached page keeps its contents once it has no
// holder, until it is evicted to make room.
class PagePool {
 public:
  // How likely a later request is to want a cached page. Unlikely pages are evicted first, but for
  // a share that only stale likely pages would otherwise fill. Within each kind, the page that was
  // released longest ago goes first.
  enum class Reuse { kUnlikely, kLikely };

  explicit PagePool(int pages);

  // Cached, and held by nobody.
  int evictable() const { return queues_[0].size + queues_[1].size; }
  int available() const { return static_cast<int>(free_.size()) + evictable(); }
  int used() const { return static_cast<int>(pages_.size()) - available(); }
  bool IsHeld(PageId page) const { return pages_[page].holders > 0; }
  bool IsShared(PageId page) const { return pages_[page].holders > 1; }

  // Takes a page to write, evicting one if none is free. One must be available.
  PageId Allocate();

  // Caches a held page that is full. If there is an `entry`, it holds the page's id for as long as
  // the page is cached, and kNoPage afterwards.
  void Cache(PageId page, PageId* entry = nullptr);

  // Takes a page that has one holder out of the cache, for that holder to write again.
  void Uncache(PageId page);

  // Frees a cached page that has no holder.
  void Evict(PageId page);

  // Adds a holder to a cached page.
  void Hold(PageId page);

  // A page that any holder has released as likely stays so until it is evicted.
  void Release(PageId page, Reuse reuse = Reuse::kLikely);

 private:
  struct Page {
    int holders = 0;
    bool cached = false;
    Reuse reuse = Reuse::kUnlikely;
    // Its neighbours in its queue, while it is evictable.
    PageId older = kNoPage;
    PageId newer = kNoPage;
    int64_t released_at = 0;
    PageId* entry = nullptr;
  };

  struct EvictionQueue {
    PageId oldest = kNoPage;
    PageId newest = kNoPage;
    int size = 0;
  };

  EvictionQueue& QueueOf(Reuse reuse) { return queues_[static_cast<size_t>(reuse)]; }
  PageId NextToEvict();
  void Enqueue(PageId id);
  void Dequeue(PageId id);

  std::vector<Page> pages_;
  std::vector<PageId> free_;
  std::array<EvictionQueue, 2> queues_;
  int64_t allocations_ = 0;  // the clock by which pages age
};

}  // namespace bitsift::engine
