// The bookkeeping for a recurrent state. Such a state cannot be cut back to a prefix, so a sequence
// can go on only from a snapshot: a state that the cache has kept at a node of the prefix tree.
//
// A snapshot takes no copy. Whenever a run ends with a page, the cache takes over the pages of the
// state, and the next run reads those and writes new ones. Runs are cut so that they end where
// later requests are likely to part from the sequence, and those snapshots last. Of the others,
// which a reply passes every page, only the latest stay, for a next turn that keeps the reply.
//
// Places in a sequence are counted in pages, and positions in tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/engine/cache/page_pool.h"
#include "server/engine/cache/prefix_tree.h"

namespace bitsift::engine {

// What one sequence holds of a RecurrentGroup.
struct RecurrentHolding {
  int position = 0;           // that the state has reached, with the runs in flight
  std::vector<PageId> pages;  // that the next run writes; none just after a snapshot
  // The snapshot that it holds, which the next run reads if it is at `position`.
  NodeId source = kNoNode;
  int source_place = 0;
  // While runs are on trial: where they started, and the state there, unless `source` has it.
  int trial_start = 0;
  std::vector<PageId> saved;
  // The places of the snapshots that it keeps for later requests. 0 stands for none.
  int start = 0;  // that it was admitted at
  int branch = 0;
  int prompt_end = 0;
  std::vector<int> passing;  // the latest two of any others, ascending

  bool Keeps(int place) const;
  bool reads_snapshot() const {
    return source != kNoNode && position == source_place * kPageTokens;
  }
  // The latest of those that are not passing: where a next turn resumes if it drops the reply.
  int anchor() const { return std::max({start, branch, prompt_end}); }
};

// The places at which a sequence should leave a lasting snapshot. 0 stands for none.
struct SnapshotPlaces {
  int branch = 0;
  int prompt_end = 0;

  // The last place before the tokens that a chat template may drop from a prompt's end.
  static int BeforeEndOf(int tokens);
};

class RecurrentGroup {
 public:
  // A state has `state_pages`. `pool` must outlive the group.
  RecurrentGroup(int state_pages, PagePool& pool) : state_pages_(state_pages), pool_(pool) {}
  RecurrentGroup(const RecurrentGroup&) = delete;
  RecurrentGroup& operator=(const RecurrentGroup&) = delete;

  // The pages that Grow would take for a run that ends at position `end`.
  int Missing(const RecurrentHolding& holding, int end) const;
  // Takes them. Returns false if there is no room.
  bool Grow(RecurrentHolding& holding, int end);

  // Where a run that could go on to position `end` has to stop, for a snapshot.
  static int RunEnd(const RecurrentHolding& holding, SnapshotPlaces places, int end);

  // Appends the page table of a run to position `end`, and counts the run as done.
  void AddRun(RecurrentHolding& holding, int end, std::vector<int32_t>& tables) const;

  // As StateCache's. The runs on trial write a second set of pages.
  bool CanBeginTrial(const RecurrentHolding& holding) const;
  void BeginTrial(RecurrentHolding& holding);
  void EndTrial(RecurrentHolding& holding, bool keeps);

  // Lets go of a snapshot that a run has read, and makes one if the state is at the end of
  // `published`, which are the sequence's nodes in the tree. Its runs must have been submitted.
  void Commit(RecurrentHolding& holding, std::span<const NodeId> published, SnapshotPlaces places);

  // Takes back the pages of the snapshot that the next run would read, to write them in place,
  // unless another sequence holds them too.
  void ForgoSnapshot(RecurrentHolding& holding);

  // The length of the longest prefix of `path` that ends with a snapshot.
  int Resumable(std::span<const NodeId> path) const;
  // Moves the sequence to the end of `path`, all of which must be Resumable.
  void Resume(RecurrentHolding& holding, std::span<const NodeId> path);

  // The sequence's end: call Stop, and then Leave for each of its nodes, from the last.
  void Stop(RecurrentHolding& holding, std::span<const NodeId> nodes);
  void Leave(const RecurrentHolding& holding, int place, NodeId node);

  // Frees the snapshot of a node that has left the tree.
  void Forget(NodeId node);

 private:
  struct Snapshot {
    std::vector<PageId> pages;  // The pool clears an entry when it evicts the page.
    bool lasting = false;       // only eviction frees it
  };

  // Null unless the node has a snapshot with all its pages.
  const Snapshot* Find(NodeId node) const;
  // Makes any snapshot of the node the last to be evicted.
  void Refresh(NodeId node);
  void ReleaseSource(RecurrentHolding& holding);
  void AddPassing(RecurrentHolding& holding, std::span<const NodeId> path);
  // Frees the snapshot at a place of `nodes`, unless it lasts or is held.
  void Drop(std::span<const NodeId> nodes, int place);

  const int state_pages_;
  PagePool& pool_;
  absl::flat_hash_map<NodeId, Snapshot> snapshots_;
};

}  // namespace bitsift::engine
