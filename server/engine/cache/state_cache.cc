#include "server/engine/cache/state_cache.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {
namespace {

// The key of the node that follows `path`, in a sequence of these tokens.
NodeKey KeyAfter(std::span<const NodeId> path, std::span<const int32_t> tokens,
                 const CacheDomain& domain) {
  NodeKey key = {.parent = path.empty() ? kNoNode : path.back(), .domain = domain};
  std::ranges::copy(tokens.subspan(path.size() * kPageTokens, kPageTokens), key.tokens.begin());
  return key;
}

SnapshotPlaces PlacesOf(const Holding& holding) {
  if (!holding.shares) return {};
  return {holding.points.branch, SnapshotPlaces::BeforeEndOf(holding.prompt_tokens)};
}

}  // namespace

StateCache::StateCache(const model::StepLimits& limits)
    : pool_(limits.pages), tree_(limits.history_pages) {
  // With fewer pages, a sequence could wait for ever.
  DCHECK(limits.pages >= model::PagesForContext(limits.groups, limits.context));
  DCHECK(limits.history_pages >= model::PagesFor(limits.context));
  for (const model::StateSpec spec : limits.groups) {
    if (spec.recurrent_pages > 0) {
      recurrent_.emplace(spec.recurrent_pages, pool_);
    } else {
      groups_.push_back(StateGroup::Create(spec, pool_, limits.history_pages));
    }
  }
}

Holding StateCache::Start(const CacheDomain& domain, bool shares, int prompt_tokens) const {
  return {.domain = domain,
          .shares = shares,
          .prompt_tokens = prompt_tokens,
          .points = {.prompt_end = prompt_tokens / kPageTokens},
          .tables = std::vector<PageTable>(groups_.size())};
}

bool StateCache::HasRoomFor(PageCounts pages) const {
  return pages.history <= tree_.available() && pages.state <= pool_.available();
}

PageCounts StateCache::Missing(const Holding& holding, int end) const {
  const int pages = std::max(model::PagesFor(end) - holding.end(), 0);
  const int state_pages = recurrent_ ? recurrent_->Missing(holding.recurrent, end) : 0;
  return {.history = pages, .state = pages * std::ssize(groups_) + state_pages};
}

PageCounts StateCache::Claim(const Holding& holding, int end) const {
  PageCounts claim = {.history = Missing(holding, end).history};
  for (size_t i = 0; i < groups_.size(); ++i)
    claim.state += groups_[i]->Claim(holding.tables[i], end);
  if (recurrent_) claim.state += recurrent_->Missing(holding.recurrent, end);
  return claim;
}

int StateCache::RunEnd(const Holding& holding, int end) const {
  return recurrent_ ? RecurrentGroup::RunEnd(holding.recurrent, PlacesOf(holding), end) : end;
}

bool StateCache::CanBeginTrial(const Holding& holding) const {
  return !recurrent_ || recurrent_->CanBeginTrial(holding.recurrent);
}

bool StateCache::BeginTrial(Holding& holding) {
  if (!CanBeginTrial(holding)) return false;
  if (recurrent_) recurrent_->BeginTrial(holding.recurrent);
  return true;
}

void StateCache::EndTrial(Holding& holding, bool keeps) {
  if (recurrent_) recurrent_->EndTrial(holding.recurrent, keeps);
}

void StateCache::ForgoSnapshot(Holding& holding) {
  if (recurrent_) recurrent_->ForgoSnapshot(holding.recurrent);
}

int StateCache::Grow(Holding& holding, int end) {
  if (recurrent_ && !recurrent_->Grow(holding.recurrent, end)) return holding.recurrent.position;
  int64_t pages = std::min<int64_t>(Missing(holding, end).history, tree_.available());
  if (!groups_.empty()) pages = std::min(pages, pool_.available() / std::ssize(groups_));
  // Nodes come first, as an evicted node frees pages that the groups need not evict then.
  for (; pages > 0; --pages) {
    holding.nodes.push_back(tree_.Allocate());
    for (const auto& group : groups_) group->Forget(holding.nodes.back());
    if (recurrent_) recurrent_->Forget(holding.nodes.back());
  }
  for (size_t i = 0; i < groups_.size(); ++i) groups_[i]->Grow(holding.tables[i], holding.end());
  return std::min(end, holding.end() * kPageTokens);
}

int StateCache::Resume(Holding& holding, std::span<const int32_t> tokens) {
  const size_t most = tokens.size() / kPageTokens;
  if (!holding.shares || std::cmp_less_equal(most, holding.published)) return 0;
  path_.assign(holding.nodes.begin(), holding.nodes.begin() + holding.published);
  while (path_.size() < most) {
    const std::optional<NodeId> node = tree_.Find(KeyAfter(path_, tokens, holding.domain));
    if (!node) break;
    path_.push_back(*node);
  }
  if (std::ssize(path_) == holding.published) return 0;
  // Even if a window's pages or a snapshot are lacking here: this sequence makes them for the next.
  holding.points.branch = static_cast<int>(path_.size());
  path_.resize(Resumable(path_));
  if (std::ssize(path_) <= holding.published) return 0;

  Truncate(holding, holding.published);
  for (const NodeId node : std::span(path_).subspan(holding.published)) {
    tree_.Hold(node);
    holding.nodes.push_back(node);
  }
  holding.published = holding.end();
  for (size_t i = 0; i < groups_.size(); ++i)
    groups_[i]->Resume(holding.tables[i], path_, holding.points);
  if (recurrent_) recurrent_->Resume(holding.recurrent, path_);
  return holding.end() * kPageTokens;
}

void StateCache::Commit(Holding& holding, std::span<const int32_t> computed) {
  const auto full_pages = static_cast<int>(computed.size() / kPageTokens);
  DCHECK(full_pages <= holding.end());
  while (holding.shares && holding.published < full_pages) PublishNext(holding, computed);
  // Windows are kept from the start of the page in progress, where another request could go on.
  for (size_t i = 0; i < groups_.size(); ++i)
    groups_[i]->Advance(holding.tables[i], full_pages, holding.points);
  // A state that has taken in a surplus token is past the published nodes, and so is no snapshot.
  if (recurrent_) {
    recurrent_->Commit(holding.recurrent, std::span(holding.nodes).first(holding.published),
                       PlacesOf(holding));
  }
}

void StateCache::Release(Holding& holding) {
  holding.points.reply_end = holding.published;
  if (recurrent_) recurrent_->Stop(holding.recurrent, holding.nodes);
  Truncate(holding, 0);
  holding.recurrent = {};
  holding.published = 0;
  holding.points = {.prompt_end = holding.points.prompt_end};
}

void StateCache::AppendTables(Holding& holding, const model::StepPlan::Run& run,
                              model::StepPlan& plan) const {
  CHECK(model::PagesFor(run.end()) <= holding.end());
  plan.history_pages.insert(plan.history_pages.end(), holding.nodes.begin(),
                            holding.nodes.begin() + model::PagesFor(run.end()));
  for (size_t i = 0; i < groups_.size(); ++i)
    groups_[i]->AppendTable(holding.tables[i], run, plan.pages[i]);
  if (!recurrent_) return;
  DCHECK(run.position == holding.recurrent.position);
  recurrent_->AddRun(holding.recurrent, run.end(), plan.pages.back());
}

// If another sequence has published the same prefix meanwhile, this one's copy is freed.
void StateCache::PublishNext(Holding& holding, std::span<const int32_t> tokens) {
  const int index = holding.published++;
  const NodeKey key = KeyAfter(std::span(holding.nodes).first(index), tokens, holding.domain);
  NodeId& node = holding.nodes[index];
  if (const std::optional<NodeId> same = tree_.Find(key)) {
    tree_.Hold(*same);
    tree_.Release(std::exchange(node, *same));
  } else {
    tree_.Insert(node, key);
  }
  for (size_t i = 0; i < groups_.size(); ++i) groups_[i]->Publish(holding.tables[i], index, node);
}

int StateCache::Resumable(std::span<const NodeId> path) const {
  // A window that serves a prefix need not serve a shorter one, so each cut asks all groups again.
  for (size_t asked = path.size() + 1; path.size() < asked;) {
    asked = path.size();
    for (const auto& group : groups_) path = path.first(group->Resumable(path));
    if (recurrent_) path = path.first(recurrent_->Resumable(path));
  }
  return static_cast<int>(path.size());
}

// The last page goes first, so that children are evicted before their parents.
void StateCache::Truncate(Holding& holding, int end) {
  for (; holding.end() > end; holding.nodes.pop_back()) {
    if (recurrent_) recurrent_->Leave(holding.recurrent, holding.end(), holding.nodes.back());
    for (size_t i = 0; i < groups_.size(); ++i)
      groups_[i]->ReleaseLast(holding.tables[i], holding.nodes.back(), holding.points);
    tree_.Release(holding.nodes.back());
  }
}

}  // namespace bitsift::engine
