#include "server/engine/cache/recurrent_group.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {
namespace {

// The next turn often parts a few tokens early: a template drops the opening of the reasoning from
// the generation prompt, or a stop string was cut from the reply.
constexpr int kSlackTokens = 8;

// A cut costs a step, and a snapshot as much memory as thousands of tokens do, so neither is worth
// fewer pages of prefill than this.
constexpr int kLeastSnapshotGap = 3;

bool IsWanted(const RecurrentHolding& holding, int place) {
  return place >= holding.anchor() + kLeastSnapshotGap;
}

}  // namespace

bool RecurrentHolding::Keeps(int place) const {
  return place == start || place == branch || place == prompt_end ||
         std::ranges::count(passing, place) > 0;
}

int SnapshotPlaces::BeforeEndOf(int tokens) {
  return std::max(tokens - kSlackTokens, 0) / kPageTokens;
}

int RecurrentGroup::Missing(const RecurrentHolding& holding, int end) const {
  return end > holding.position && holding.pages.empty() ? state_pages_ : 0;
}

bool RecurrentGroup::Grow(RecurrentHolding& holding, int end) {
  const int missing = Missing(holding, end);
  if (missing > pool_.available()) return false;
  for (int i = 0; i < missing; ++i) holding.pages.push_back(pool_.Allocate());
  return true;
}

int RecurrentGroup::RunEnd(const RecurrentHolding& holding, SnapshotPlaces places, int end) {
  for (const int place : {places.branch, places.prompt_end}) {
    if (place * kPageTokens > holding.position && IsWanted(holding, place))
      end = std::min(end, place * kPageTokens);
  }
  return end;
}

void RecurrentGroup::AddRun(RecurrentHolding& holding, int end,
                            std::vector<int32_t>& tables) const {
  CHECK(std::ssize(holding.pages) == state_pages_);
  const bool reads_saved = !holding.saved.empty() && holding.position == holding.trial_start;
  const std::vector<PageId>& before = holding.reads_snapshot() ? snapshots_.at(holding.source).pages
                                      : reads_saved            ? holding.saved
                                                               : holding.pages;
  tables.insert(tables.end(), before.begin(), before.end());
  tables.insert(tables.end(), holding.pages.begin(), holding.pages.end());
  holding.position = end;
}

// A trial is worth less than the snapshots that it would evict from a small pool.
bool RecurrentGroup::CanBeginTrial(const RecurrentHolding& holding) const {
  return holding.reads_snapshot() || pool_.available() > 2 * state_pages_;
}

void RecurrentGroup::BeginTrial(RecurrentHolding& holding) {
  DCHECK(holding.saved.empty() && !holding.pages.empty());
  holding.trial_start = holding.position;
  if (holding.reads_snapshot()) return;
  holding.saved.swap(holding.pages);
  for (int i = 0; i < state_pages_; ++i) holding.pages.push_back(pool_.Allocate());
}

void RecurrentGroup::EndTrial(RecurrentHolding& holding, bool keeps) {
  if (!keeps) holding.position = holding.trial_start;
  if (!keeps && !holding.saved.empty()) holding.saved.swap(holding.pages);
  for (const PageId page : holding.saved) pool_.Release(page);
  holding.saved.clear();
}

void RecurrentGroup::Commit(RecurrentHolding& holding, std::span<const NodeId> published,
                            SnapshotPlaces places) {
  if (holding.position > holding.source_place * kPageTokens) ReleaseSource(holding);
  const auto place = static_cast<int>(published.size());
  if (place == 0 || holding.position != place * kPageTokens || holding.Keeps(place)) return;

  const bool lasts = place == places.prompt_end && IsWanted(holding, place);
  if (lasts) {
    holding.prompt_end = place;
  } else if (place == places.branch && IsWanted(holding, place)) {
    // The branch moves on for as long as the sequence trails another with the same prompt.
    Drop(published, std::exchange(holding.branch, place));
  } else {
    AddPassing(holding, published);
    // The anchor must outlast a long reply, and is worth more than a passing snapshot. Nothing
    // holds it, as that would halve how many sequences can run.
    if (holding.anchor() > 0 && Find(published[holding.anchor() - 1]) != nullptr) {
      Refresh(published[holding.anchor() - 1]);
      if (pool_.available() <= 2 * state_pages_) return;
    }
  }
  const NodeId node = published.back();
  if (Find(node) != nullptr) {
    snapshots_[node].lasting |= lasts;
    return;
  }
  Forget(node);
  Snapshot& snapshot = snapshots_[node] = {std::exchange(holding.pages, {}), lasts};
  for (PageId& page : snapshot.pages) pool_.Cache(page, &page);
  holding.source = node;
  holding.source_place = place;
}

void RecurrentGroup::ForgoSnapshot(RecurrentHolding& holding) {
  if (holding.source == kNoNode || !holding.pages.empty()) return;
  const std::vector<PageId>& pages = snapshots_.at(holding.source).pages;
  if (pool_.IsShared(pages.front())) return;
  holding.pages = pages;
  for (const PageId page : holding.pages) pool_.Uncache(page);
  snapshots_.erase(std::exchange(holding.source, kNoNode));
}

int RecurrentGroup::Resumable(std::span<const NodeId> path) const {
  while (!path.empty() && Find(path.back()) == nullptr) path = path.first(path.size() - 1);
  return static_cast<int>(path.size());
}

void RecurrentGroup::Resume(RecurrentHolding& holding, std::span<const NodeId> path) {
  ReleaseSource(holding);
  const bool is_admitted_here = holding.position == 0;
  holding.source = path.back();
  holding.source_place = static_cast<int>(path.size());
  holding.position = holding.source_place * kPageTokens;
  if (is_admitted_here) {
    holding.start = holding.source_place;
  } else {
    AddPassing(holding, path);
  }
  Snapshot& snapshot = snapshots_.at(holding.source);
  snapshot.lasting |= is_admitted_here;
  for (const PageId page : snapshot.pages) pool_.Hold(page);
}

void RecurrentGroup::Stop(RecurrentHolding& holding, std::span<const NodeId> nodes) {
  ReleaseSource(holding);
  for (const PageId page : holding.pages) pool_.Release(page);
  holding.pages.clear();
  // The older of two is only for a next turn that parts before the later one.
  if (holding.passing.size() > 1 &&
      holding.passing.back() <= SnapshotPlaces::BeforeEndOf(holding.position)) {
    Drop(nodes, holding.passing.front());
  }
}

// A snapshot was released when the sequence went past it. Releasing it again puts it beside its
// node's other pages in the order of eviction, so that a prefix is evicted from its end.
void RecurrentGroup::Leave(const RecurrentHolding& holding, int place, NodeId node) {
  if (holding.Keeps(place)) Refresh(node);
}

void RecurrentGroup::Refresh(NodeId node) {
  const Snapshot* snapshot = Find(node);
  if (snapshot == nullptr) return;
  for (const PageId page : snapshot->pages) {
    pool_.Hold(page);
    pool_.Release(page);
  }
}

void RecurrentGroup::Forget(NodeId node) {
  const auto found = snapshots_.find(node);
  if (found == snapshots_.end()) return;
  for (const PageId page : found->second.pages) {
    if (page != kNoPage) pool_.Evict(page);
  }
  snapshots_.erase(found);
}

const RecurrentGroup::Snapshot* RecurrentGroup::Find(NodeId node) const {
  const auto found = snapshots_.find(node);
  if (found == snapshots_.end() || std::ranges::count(found->second.pages, kNoPage) > 0)
    return nullptr;
  return &found->second;
}

void RecurrentGroup::ReleaseSource(RecurrentHolding& holding) {
  if (holding.source == kNoNode) return;
  // A passing snapshot becomes likely to be wanted only if the sequence ends soon after it.
  const bool passes = std::ranges::count(holding.passing, holding.source_place) > 0;
  for (const PageId page : snapshots_.at(std::exchange(holding.source, kNoNode)).pages)
    pool_.Release(page, passes ? PagePool::Reuse::kUnlikely : PagePool::Reuse::kLikely);
}

void RecurrentGroup::AddPassing(RecurrentHolding& holding, std::span<const NodeId> path) {
  if (holding.passing.size() > 1) {
    Drop(path, holding.passing.front());
    holding.passing.erase(holding.passing.begin());
  }
  holding.passing.push_back(static_cast<int>(path.size()));
}

void RecurrentGroup::Drop(std::span<const NodeId> nodes, int place) {
  if (place == 0) return;
  const NodeId node = nodes[place - 1];
  // If this sequence's was evicted, the node may have another's by now, which that one may hold.
  const Snapshot* snapshot = Find(node);
  if (snapshot != nullptr && !snapshot->lasting && !pool_.IsHeld(snapshot->pages.front()))
    Forget(node);
}

}  // namespace bitsift::engine
