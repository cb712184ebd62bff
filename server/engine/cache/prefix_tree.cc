#include "server/engine/cache/prefix_tree.h"

#include "base/check.h"

namespace bitsift::engine {

NodeId PrefixTree::Allocate() {
  const NodeId node = ids_.Allocate();
  if (const std::optional<NodeKey> evicted = std::exchange(keys_[node], std::nullopt)) {
    nodes_.erase(*evicted);
  }
  return node;
}

void PrefixTree::Insert(NodeId node, const NodeKey& key) {
  DCHECK(key.parent == kNoNode || ids_.IsHeld(key.parent));
  DCHECK(!nodes_.contains(key));
  ids_.Cache(node);
  keys_[node] = key;
  nodes_.emplace(key, node);
}

std::optional<NodeId> PrefixTree::Find(const NodeKey& key) const {
  const auto found = nodes_.find(key);
  if (found == nodes_.end()) return std::nullopt;
  return found->second;
}

}  // namespace bitsift::engine
