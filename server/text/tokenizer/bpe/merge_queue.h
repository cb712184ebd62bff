#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace bitsift::text {

// A priority queue of a word's candidate merges: lowest rank first, and leftmost first within a
// rank.
//
// A short word uses a binary heap. On a long one each pop of a heap would miss the cache many
// times, so merges of later ranks wait in an unsorted list for each rank. A list is sorted when its
// turn comes, and its merges then sweep the word from left to right.
class MergeQueue {
 public:
  struct Merge {
    uint32_t rank = 0;
    int32_t position = 0;

    auto operator<=>(const Merge&) const = default;
  };

  // Readies an empty queue for a word of this many symbols.
  void Start(size_t symbols);

  void Push(Merge merge);
  std::optional<Merge> Pop();

  // The position of a merge that comes soon, for prefetching; 0 if none is known.
  int32_t Upcoming() const { return sweep_.size() > kLookahead ? sweep_.end()[-kLookahead] : 0; }

 private:
  static constexpr int kLookahead = 12;

  template <typename T>
  using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

  uint32_t sweep_rank_ = 0;
  std::vector<int32_t> sweep_;  // Positions of merges of `sweep_rank_`, the leftmost last.
  MinHeap<Merge> due_;          // Pushed with a rank up to sweep_rank_.
  absl::flat_hash_map<uint32_t, std::vector<int32_t>> waiting_;
  MinHeap<uint32_t> waiting_ranks_;
};

}  // namespace bitsift::text
