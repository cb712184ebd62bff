#include "server/engine/cache/state_group.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {
namespace {

// For layers that attend to every position: a sequence holds all its pages to its end.
class PagedGroup final : public StateGroup {
 public:
  PagedGroup(PagePool& pool, int nodes) : StateGroup({}, pool, nodes) {}

  int Resumable(std::span<const NodeId> path) const override {
    const auto lacks_page = [this](NodeId node) { return PageOf(node) == kNoPage; };
    return static_cast<int>(std::ranges::find_if(path, lacks_page) - path.begin());
  }

  void Advance(PageTable& /*table*/, int /*next*/, const ResumePoints& /*points*/) override {}

  void ReleaseLast(PageTable& table, NodeId /*node*/, const ResumePoints& /*points*/) override {
    pool().Release(table.pages.back());
    table.pages.pop_back();
  }
};

// For layers with a sliding window: a sequence holds only the pages that its next tokens see. Those
// that it leaves behind stay cached, but are the first to be evicted, unless a request would need
// them to go on from one of the sequence's resume points.
class WindowGroup final : public StateGroup {
 public:
  WindowGroup(model::StateSpec spec, PagePool& pool, int nodes) : StateGroup(spec, pool, nodes) {}

  int Resumable(std::span<const NodeId> path) const override {
    int length = static_cast<int>(path.size());
    // A node without a page rules out every prefix whose window has that node.
    for (int index = length - 1; index >= FirstReadFrom(length); --index) {
      if (PageOf(path[index]) == kNoPage) length = index;
    }
    return length;
  }

  void Advance(PageTable& table, int next, const ResumePoints& points) override {
    const int first_read = FirstReadFrom(next);
    DCHECK(first_read >= table.first);
    for (int index = table.first; index < std::min(first_read, table.end()); ++index) {
      pool().Release(std::exchange(table.pages[index], kNoPage),
                     Serves(index, points) ? PagePool::Reuse::kLikely : PagePool::Reuse::kUnlikely);
    }
    table.first = first_read;
  }

  void ReleaseLast(PageTable& table, NodeId node, const ResumePoints& points) override {
    PageId page = table.pages.back();
    table.pages.pop_back();
    // A resume point's pages were let go earlier. Releasing them again puts them in the order of
    // eviction where the pages of a paged group are, so that a prefix is evicted from its end.
    if (page == kNoPage && PageOf(node) != kNoPage && Serves(table.end(), points)) {
      page = PageOf(node);
      pool().Hold(page);
    }
    if (page != kNoPage) pool().Release(page);
    table.first = std::min(table.first, table.end());
  }

 private:
  // Whether a request that goes on from one of the points reads the page at `index`.
  bool Serves(int index, const ResumePoints& points) const {
    // The next turn often parts a few tokens early: a template drops the last tokens of the
    // generation prompt, or a stop string was cut from the reply.
    constexpr int kSlackPages = 2;
    const auto serves = [&](int point) {
      return index < point && index >= FirstReadFrom(std::max(point - kSlackPages, 0));
    };
    return serves(points.branch) || serves(points.prompt_end) || serves(points.reply_end);
  }
};

}  // namespace

std::unique_ptr<StateGroup> StateGroup::Create(model::StateSpec spec, PagePool& pool, int nodes) {
  if (spec.window == 0) return std::make_unique<PagedGroup>(pool, nodes);
  return std::make_unique<WindowGroup>(spec, pool, nodes);
}

int StateGroup::Claim(const PageTable& table, int end) const {
  const int most_at_once = std::min(model::PagesFor(end) - table.first, spec_.PagesToRun(end));
  return std::max(most_at_once - (table.end() - table.first), 0);
}

void StateGroup::Grow(PageTable& table, int end) {
  while (table.end() < end) table.pages.push_back(pool_.Allocate());
}

void StateGroup::Resume(PageTable& table, std::span<const NodeId> path,
                        const ResumePoints& points) {
  Advance(table, static_cast<int>(path.size()), points);
  table.pages.resize(std::max(table.end(), table.first), kNoPage);
  for (const NodeId node : path.subspan(table.end())) {
    pool_.Hold(PageOf(node));
    table.pages.push_back(PageOf(node));
  }
}

void StateGroup::Publish(PageTable& table, int index, NodeId node) {
  PageId& own = table.pages[index];
  if (PageOf(node) == kNoPage) {
    pool_.Cache(own, &node_pages_[node]);
  } else {
    pool_.Hold(PageOf(node));
    pool_.Release(std::exchange(own, PageOf(node)));
  }
}

void StateGroup::Forget(NodeId node) {
  if (PageOf(node) != kNoPage) pool_.Evict(PageOf(node));
}

void StateGroup::AppendTable(const PageTable& table, const model::StepPlan::Run& run,
                             std::vector<int32_t>& tables) const {
  const int first = spec_.FirstPage(run.position);
  const int end = model::PagesFor(run.end());
  CHECK(table.first <= first && end <= table.end());
  const auto pages = std::span(table.pages).subspan(first, end - first);
  DCHECK(std::ranges::all_of(pages, [this](PageId page) { return pool_.IsHeld(page); }));
  tables.insert(tables.end(), pages.begin(), pages.end());
}

}  // namespace bitsift::engine
