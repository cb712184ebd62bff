#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/ops/ops.h"
#include "server/engine/cache/page_pool.h"
#include "server/engine/request/tokenized_request.h"

namespace bitsift::engine {

// Only sequences of one domain share prefixes. Keys and values depend on the precision and the
// LongRoPE factors that made them, and tenants must not learn of each other's prompts.
struct CacheDomain {
  Tenant tenant = {};
  Precision precision = Precision::kFull;
  bool short_rope = false;

  bool operator==(const CacheDomain&) const = default;
};

// A node of the tree stands for a prefix of whole pages. Its id is also that of the history page
// that has the prefix's last tokens on the device.
using NodeId = PageId;
inline constexpr NodeId kNoNode = kNoPage;

// What a node's pages hold follows from its key alone.
struct NodeKey {
  NodeId parent = kNoNode;
  std::array<int32_t, kPageTokens> tokens = {};
  CacheDomain domain;

  bool operator==(const NodeKey&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const NodeKey& key) {
    return Hash::combine(std::move(hash), key.parent, key.tokens, key.domain.tenant,
                         key.domain.precision, key.domain.short_rope);
  }
};

// The prefixes that sequences have computed. Which pages of state a node still has is each
// StateGroup's business.
//
// A node is known by its parent's id, which is exact as long as no parent is evicted before its
// child. Eviction takes the node that was released longest ago, so callers see to that by holding a
// node's parent for as long as they hold the node.
class PrefixTree {
 public:
  explicit PrefixTree(int nodes) : ids_(nodes), keys_(nodes) {}

  int available() const { return ids_.available(); }

  // Takes a node that is not in the tree, evicting one if none is free. One must be available.
  NodeId Allocate();

  // Puts a node from Allocate, whose page is now full, in the tree. No other may have the key.
  void Insert(NodeId node, const NodeKey& key);

  std::optional<NodeId> Find(const NodeKey& key) const;

  void Hold(NodeId node) { ids_.Hold(node); }
  void Release(NodeId node) { ids_.Release(node); }

 private:
  PagePool ids_;
  std::vector<std::optional<NodeKey>> keys_;  // for each node that is in the tree
  absl::flat_hash_map<NodeKey, NodeId> nodes_;
};

}  // namespace bitsift::engine
