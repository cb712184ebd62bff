#include "server/text/stop_filter.h"

#include <algorithm>
#include <utility>

namespace bitsift {

StopFilter::StopFilter(std::span<const std::string> stops) : nodes_(1) {
  struct Cursor {
    uint32_t offset;
    uint32_t length;
    uint32_t node;
  };
  std::vector<Cursor> cursors;
  for (const std::string& stop : stops) {
    cursors.push_back(
        {static_cast<uint32_t>(stops_.size()), static_cast<uint32_t>(stop.size()), 0});
    stops_ += stop;
  }
  // All strings grow a byte at a time, since a node's fallback is found among shorter nodes.
  for (uint32_t length = 1; !cursors.empty(); ++length) {
    for (Cursor& cursor : cursors) {
      const char byte = stops_[cursor.offset + length - 1];
      const auto [child, is_new] = children_.try_emplace({cursor.node, byte}, nodes_.size());
      if (is_new) {
        const uint32_t fallback = length == 1 ? 0 : Next(nodes_[cursor.node].fallback, byte);
        nodes_.push_back({cursor.offset, length, fallback, nodes_[fallback].stop_length});
      }
      cursor.node = child->second;
      if (length == cursor.length) nodes_[cursor.node].stop_length = length;
    }
    std::erase_if(cursors, [length](const Cursor& cursor) { return cursor.length == length; });
  }
}

std::string StopFilter::Push(std::string_view text) {
  if (stopped()) return "";
  const std::string_view held = Spelling(state_);
  size_t taken = 0;
  while (taken < text.size() && !stopped()) state_ = Next(state_, text[taken++]);
  const Node& node = nodes_[state_];
  const size_t released = held.size() + taken - (stopped() ? node.stop_length : node.length);
  std::string result(held.substr(0, released));
  result += text.substr(0, released - result.size());
  return result;
}

std::string StopFilter::Flush() {
  return stopped() ? "" : std::string(Spelling(std::exchange(state_, 0)));
}

uint32_t StopFilter::Next(uint32_t node, char byte) const {
  while (true) {
    const auto child = children_.find(std::pair(node, byte));
    if (child != children_.end()) return child->second;
    if (node == 0) return 0;
    node = nodes_[node].fallback;
  }
}

std::string_view StopFilter::Spelling(uint32_t node) const {
  return std::string_view(stops_).substr(nodes_[node].offset, nodes_[node].length);
}

}  // namespace bitsift
