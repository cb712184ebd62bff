#include "server/text/reply/stop_matcher.h"

#include <algorithm>
#include <string_view>

#include "base/check.h"

namespace bitsift::text {

StopMatcher::StopMatcher(std::span<const std::string> stops) : nodes_(1) {
  DCHECK(std::ranges::none_of(stops, [](const std::string& stop) { return stop.empty(); }));
  struct Cursor {
    std::string_view stop;
    uint32_t node = 0;
  };
  std::vector<Cursor> cursors;
  for (const std::string& stop : stops) cursors.push_back({stop});
  // The trie is built breadth first, since a node's failure link leads to a shorter node.
  for (uint32_t length = 1; !cursors.empty(); ++length) {
    for (Cursor& cursor : cursors) {
      const char byte = cursor.stop[length - 1];
      const auto [child, is_new] = children_.try_emplace({cursor.node, byte}, nodes_.size());
      if (is_new) {
        const uint32_t failure_link =
            length == 1 ? 0 : Next(nodes_[cursor.node].failure_link, byte);
        nodes_.push_back({length, failure_link, nodes_[failure_link].stop_length});
      }
      cursor.node = child->second;
      if (length == cursor.stop.size()) nodes_[cursor.node].stop_length = length;
    }
    std::erase_if(cursors, [length](const Cursor& cursor) { return cursor.stop.size() == length; });
  }
}

uint32_t StopMatcher::Next(uint32_t node, char byte) const {
  while (true) {
    const auto child = children_.find(std::pair(node, byte));
    if (child != children_.end()) return child->second;
    if (node == 0) return 0;
    node = nodes_[node].failure_link;
  }
}

}  // namespace bitsift::text
