#include "server/engine/cache/page_pool.h"

#include <numeric>

namespace bitsift {

PagePool::PagePool(int pages) : pages_(pages), free_(pages) {
  // Low pages go first, so that the memory of the others stays untouched for as long as it can.
  std::iota(free_.rbegin(), free_.rend(), 0);
}

PageId PagePool::Allocate() {
  PageId id = oldest_;
  if (free_.empty()) {
    RemoveEvictable(id);
    cache_.erase(*pages_[id].key);
    pages_[id].key.reset();
  } else {
    id = free_.back();
    free_.pop_back();
  }
  pages_[id].holders = 1;
  return id;
}

std::optional<PageId> PagePool::Share(const PageKey& key) {
  const auto found = cache_.find(key);
  if (found == cache_.end()) return std::nullopt;
  const PageId id = found->second;
  if (pages_[id].holders++ == 0) RemoveEvictable(id);
  return id;
}

void PagePool::Publish(PageId page, const PageKey& key) {
  pages_[page].key = key;
  cache_.emplace(key, page);
}

void PagePool::Release(PageId page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].key) {
    AddEvictable(page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::AddEvictable(PageId id) {
  pages_[id].older = newest_;
  pages_[id].newer = kNoPage;
  (newest_ == kNoPage ? oldest_ : pages_[newest_].newer) = id;
  newest_ = id;
  ++evictable_;
}

void PagePool::RemoveEvictable(PageId id) {
  const Page& page = pages_[id];
  (page.older == kNoPage ? oldest_ : pages_[page.older].newer) = page.newer;
  (page.newer == kNoPage ? newest_ : pages_[page.newer].older) = page.older;
  --evictable_;
}

}  // namespace bitsift
