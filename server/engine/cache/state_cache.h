#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/engine/cache/page_pool.h"
#include "server/engine/cache/prefix_tree.h"
#include "server/engine/cache/recurrent_group.h"
#include "server/engine/cache/state_group.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// A number of pages from each of the two pools.
struct PageCounts {
  int64_t history = 0;
  int64_t state = 0;

  PageCounts operator+(const PageCounts& other) const {
    return {history + other.history, state + other.state};
  }
  PageCounts operator-(const PageCounts& other) const {
    return {history - other.history, state - other.state};
  }
};

// What one sequence holds of the cache. Only StateCache changes it, but for `domain`.
struct Holding {
  // How many pages each table has.
  int end() const { return static_cast<int>(nodes.size()); }

  CacheDomain domain;  // may change only while the sequence holds nothing
  bool shares = true;
  int prompt_tokens = 0;
  ResumePoints points;

  std::vector<NodeId> nodes;      // the history's page table
  int published = 0;              // how many of `nodes`, from the first, are in the tree
  std::vector<PageTable> tables;  // for each group that keeps positions
  RecurrentHolding recurrent;
};

// Hands out the pages of all the groups of a model, and of its token history, and keeps the full
// ones as a prefix cache.
//
// Steps run in the order in which they are planned. So a position counts as computed as soon as a
// step has it, and a page may go to another sequence while its last reader is still in flight.
class StateCache {
 public:
  explicit StateCache(const model::StepLimits& limits);
  StateCache(const StateCache&) = delete;
  StateCache& operator=(const StateCache&) = delete;

  const PagePool& pool() const { return pool_; }  // the groups'

  // The holding of a sequence that has no page yet. Unless it `shares`, the sequence neither reads
  // the prefix cache nor adds to it.
  Holding Start(const CacheDomain& domain, bool shares, int prompt_tokens) const;

  // Whether so many pages are free or evictable.
  bool HasRoomFor(PageCounts pages) const;

  // The pages that Grow would take for a run that ends at position `end`.
  PageCounts Missing(const Holding& holding, int end) const;

  // The pages to set aside for the sequence to get to position `end` in several runs. That is fewer
  // than are missing if windows free some on the way.
  PageCounts Claim(const Holding& holding, int end) const;

  // The position, at most `end`, at which the sequence's next run has to stop for a snapshot.
  int RunEnd(const Holding& holding, int end) const;

  // Whether a position that has run, but is not committed, can run again. A recurrent state has
  // taken in its token for good.
  bool CanRerun() const { return !recurrent_; }

  // Puts the sequence's next runs on trial, as they have guesses: unless EndTrial `keeps` them, a
  // recurrent state goes back to where it is now. That may take pages, and fails without them. The
  // first of the runs must have its pages, and nothing may be committed meanwhile.
  bool CanBeginTrial(const Holding& holding) const;
  bool BeginTrial(Holding& holding);
  void EndTrial(Holding& holding, bool keeps);

  // Gives up a snapshot that the sequence has just made or resumed from, if that spares it pages.
  void ForgoSnapshot(Holding& holding);

  // Takes pages for the positions before `end`, or for as many as there is room for. Returns the
  // position, at most `end`, that the sequence can now run to.
  int Grow(Holding& holding, int end);

  // Takes the pages of the longest cached prefix of `tokens` from which every group can go on, if
  // it is longer than what the sequence has committed. Returns that length, or 0.
  int Resume(Holding& holding, std::span<const int32_t> tokens);

  // Publishes the full pages of `computed`, and lets go of those that have left a window. These are
  // the sequence's tokens from the first, and only steps that have been submitted may have them.
  void Commit(Holding& holding, std::span<const int32_t> computed);

  // Lets go of all the sequence's pages.
  void Release(Holding& holding);

  // Appends the page tables of the sequence's next run, which must have its pages.
  void AppendTables(Holding& holding, const model::StepPlan::Run& run, model::StepPlan& plan) const;

 private:
  void PublishNext(Holding& holding, std::span<const int32_t> tokens);
  // The length of the longest prefix of `path` from which every group can go on.
  int Resumable(std::span<const NodeId> path) const;
  void Truncate(Holding& holding, int end);

  PagePool pool_;
  PrefixTree tree_;
  std::vector<std::unique_ptr<StateGroup>> groups_;  // that keep positions
  std::optional<RecurrentGroup> recurrent_;
  std::vector<NodeId> path_;  // a member only so that it keeps its capacity
};

}  // namespace bitsift::engine
