#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace bitsift {

// Passes text on up to the first stop string to be completed, and holds back only what may yet turn
// out to start one. An Aho-Corasick automaton, so each byte takes constant time on average.
class StopFilter {
 public:
  // None of `stops` is empty.
  explicit StopFilter(std::span<const std::string> stops);

  bool stopped() const { return nodes_[state_].stop_length > 0; }

  // Takes more text, and returns what is now known to come before any stop string.
  std::string Push(std::string_view text);

  // Returns what is held back, at the end of the text.
  std::string Flush();

 private:
  // A prefix of some stop string.
  struct Node {
    uint32_t offset = 0;  // Where stops_ spells it.
    uint32_t length = 0;
    uint32_t fallback = 0;     // Its longest proper suffix that is a node.
    uint32_t stop_length = 0;  // Of the longest stop string that it ends with.
  };

  uint32_t Next(uint32_t node, char byte) const;
  std::string_view Spelling(uint32_t node) const;

  std::string stops_;
  std::vector<Node> nodes_;  // The empty prefix is first.
  absl::flat_hash_map<std::pair<uint32_t, char>, uint32_t> children_;
  uint32_t state_ = 0;  // It spells the text that is held back, which so needs no buffer.
};

}  // namespace bitsift
