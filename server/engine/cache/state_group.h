// The bookkeeping for one of StepLimits::groups. Places in a sequence are counted in pages.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "server/engine/cache/page_pool.h"
#include "server/engine/cache/prefix_tree.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// A sequence's pages in one group, from position 0.
struct PageTable {
  int end() const { return static_cast<int>(pages.size()); }

  std::vector<PageId> pages;
  int first = 0;  // The sequence has let go of the pages before this one, which are kNoPage.
};

// The lengths of the prefixes of a sequence from which later requests are likely to go on.
struct ResumePoints {
  // Where the sequence parted from what the tree knew: the end of a shared system prompt, say.
  int branch = 0;
  // The next turn of a chat parts here if the template writes the reply otherwise than it came.
  int prompt_end = 0;
  int reply_end = 0;  // known once the sequence gives its pages back
};

// Fills and empties sequences' page tables, and knows which page, if any, each node of the prefix
// tree has in this group. A sequence that holds a node's page also holds the node.
class StateGroup {
 public:
  // `pool` must outlive the group.
  static std::unique_ptr<StateGroup> Create(model::StateSpec spec, PagePool& pool, int nodes);

  StateGroup(const StateGroup&) = delete;
  StateGroup& operator=(const StateGroup&) = delete;
  virtual ~StateGroup() = default;

  // The length of the longest prefix of `path` from which a sequence could go on, with the pages
  // that this group still has.
  virtual int Resumable(std::span<const NodeId> path) const = 0;

  // Lets go of the pages that no token from page `next` on will read.
  virtual void Advance(PageTable& table, int next, const ResumePoints& points) = 0;

  // Removes the table's last page, which goes with `node`.
  virtual void ReleaseLast(PageTable& table, NodeId node, const ResumePoints& points) = 0;

  // How many more pages to set aside, for the sequence to get as far as position `end`.
  int Claim(const PageTable& table, int end) const;

  // Adds new pages until there are `end`. They must be available.
  void Grow(PageTable& table, int end);

  // Makes the table that of a sequence at the end of `path`, all of which must be Resumable. So far
  // the table must be that of a prefix of `path`.
  void Resume(PageTable& table, std::span<const NodeId> path, const ResumePoints& points);

  // Gives `node` the table's full page at `index`. If the node has a page already, the table takes
  // that one instead.
  void Publish(PageTable& table, int index, NodeId node);

  // Frees the page of a node that has left the tree.
  void Forget(NodeId node);

  // Appends the part of the table that StepPlan::pages has for `run`.
  void AppendTable(const PageTable& table, const model::StepPlan::Run& run,
                   std::vector<int32_t>& tables) const;

 protected:
  StateGroup(model::StateSpec spec, PagePool& pool, int nodes)
      : spec_(spec), pool_(pool), node_pages_(nodes, kNoPage) {}

  // The first page that a token of page `next` reads.
  int FirstReadFrom(int next) const { return spec_.FirstPage(next * kPageTokens); }
  PageId PageOf(NodeId node) const { return node_pages_[node]; }
  PagePool& pool() { return pool_; }

 private:
  const model::StateSpec spec_;
  PagePool& pool_;
  std::vector<PageId> node_pages_;  // The pool clears an entry when it evicts the page.
};

}  // namespace bitsift::engine
