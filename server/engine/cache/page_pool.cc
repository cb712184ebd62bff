#include "server/engine/cache/page_pool.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"

namespace bitsift::engine {

PagePool::PagePool(int pages) : pages_(pages), free_(pages) {
  // Low pages go first, so that the memory of the others stays untouched for as long as it can.
  std::iota(free_.rbegin(), free_.rend(), 0);
}

PageId PagePool::Allocate() {
  CHECK(available() > 0);
  if (free_.empty()) Evict(NextToEvict());
  ++allocations_;
  const PageId page = free_.back();
  free_.pop_back();
  pages_[page] = {.holders = 1};
  return page;
}

void PagePool::Cache(PageId page, PageId* entry) {
  DCHECK(IsHeld(page) && !pages_[page].cached);
  pages_[page].cached = true;
  pages_[page].entry = entry;
  if (entry != nullptr) *entry = page;
}

void PagePool::Uncache(PageId page) {
  DCHECK(pages_[page].holders == 1 && pages_[page].cached);
  pages_[page] = {.holders = 1};
}

void PagePool::Evict(PageId page) {
  DCHECK(!IsHeld(page) && pages_[page].cached);
  Dequeue(page);
  if (pages_[page].entry != nullptr) *pages_[page].entry = kNoPage;
  pages_[page] = {};
  free_.push_back(page);
}

void PagePool::Hold(PageId page) {
  DCHECK(pages_[page].cached);
  if (pages_[page].holders++ == 0) Dequeue(page);
}

void PagePool::Release(PageId page, Reuse reuse) {
  DCHECK(IsHeld(page));
  pages_[page].reuse = std::max(pages_[page].reuse, reuse);
  if (--pages_[page].holders > 0) return;
  if (pages_[page].cached) {
    Enqueue(page);
  } else {
    free_.push_back(page);
  }
}

// On a warm server likely pages would otherwise fill the pool, and no page that has left a window
// would last until a second question about the same document.
PageId PagePool::NextToEvict() {
  constexpr int kUnlikelyShare = 4;  // a quarter of the pool
  const EvictionQueue& unlikely = QueueOf(Reuse::kUnlikely);
  const EvictionQueue& likely = QueueOf(Reuse::kLikely);
  if (likely.size == 0) return unlikely.oldest;
  if (unlikely.size == 0) return likely.oldest;
  // Plain LRU would have evicted a stale page by now.
  const bool is_stale = allocations_ - pages_[likely.oldest].released_at >= std::ssize(pages_);
  const bool has_share = unlikely.size >= std::ssize(pages_) / kUnlikelyShare;
  return is_stale && !has_share ? likely.oldest : unlikely.oldest;
}

void PagePool::Enqueue(PageId id) {
  Page& page = pages_[id];
  EvictionQueue& queue = QueueOf(page.reuse);
  page.older = queue.newest;
  page.newer = kNoPage;
  (queue.newest == kNoPage ? queue.oldest : pages_[queue.newest].newer) = id;
  queue.newest = id;
  ++queue.size;
  page.released_at = allocations_;
}

void PagePool::Dequeue(PageId id) {
  const Page& page = pages_[id];
  EvictionQueue& queue = QueueOf(page.reuse);
  (page.older == kNoPage ? queue.oldest : pages_[page.older].newer) = page.newer;
  (page.newer == kNoPage ? queue.newest : pages_[page.newer].older) = page.older;
  --queue.size;
}

}  // namespace bitsift::engine
