#include "server/text/grammar/grammar.h"

#include <utility>

#include "base/check.h"
#include "base/status.h"

namespace bitsift::text::grammar {
namespace {

// Makes the nodes from which no text reaches an end match nothing. Returns whether `start` is left.
bool RemoveDeadEnds(std::vector<Node>& nodes, NodeId start) {
  // Link 2i is node i's `next`, and link 2i + 1 its `other`. The links into a node form a linked
  // list, so the search can go backwards from kEnd.
  constexpr int32_t kNoLink = -1;
  std::vector<int32_t> first_link(nodes.size(), kNoLink);
  std::vector<int32_t> next_link(2 * nodes.size());
  std::vector<int8_t> lacking(nodes.size());  // of a node's links, how many more must reach kEnd
  for (NodeId id = kEnd + 1; id < std::ssize(nodes); ++id) {
    next_link[size_t{2} * id] = std::exchange(first_link[nodes[id].next], 2 * id);
    next_link[size_t{2} * id + 1] = std::exchange(first_link[nodes[id].other], 2 * id + 1);
    lacking[id] = nodes[id].kind == Node::Kind::kCall ? 2 : 1;
  }
  lacking[kNever] = 1;
  for (std::vector<NodeId> found = {kEnd}; !found.empty();) {
    const NodeId id = found.back();
    found.pop_back();
    for (int32_t link = first_link[id]; link != kNoLink; link = next_link[link]) {
      if (--lacking[link / 2] == 0) found.push_back(link / 2);
    }
  }
  for (size_t id = 0; id < nodes.size(); ++id) {
    if (lacking[id] > 0) nodes[id] = {};
  }
  return lacking[start] <= 0;
}

}  // namespace

NodeId Builder::Byte(uint8_t first, uint8_t last, NodeId next) {
  return Make({.kind = Node::Kind::kByte, .first = first, .last = last, .next = next});
}

NodeId Builder::Text(std::string_view text, NodeId next) {
  for (auto byte = text.rbegin(); byte != text.rend(); ++byte) next = Byte(*byte, *byte, next);
  return next;
}

NodeId Builder::Either(NodeId one, NodeId other) {
  if (one == kNever) return other;
  return other == kNever ? one : Make({.next = one, .other = other});
}

NodeId Builder::Call(NodeId rule, NodeId next) {
  return next == kEnd ? rule : Make({.kind = Node::Kind::kCall, .next = next, .other = rule});
}

void Builder::AddOption(NodeId placeholder, NodeId option) {
  DCHECK(nodes_[placeholder].kind == Node::Kind::kEither && nodes_[placeholder].other == kNever);
  const NodeId options = Either(nodes_[placeholder].next, option);
  if (ok()) nodes_[placeholder].next = options;
}

bool Builder::Spend(int64_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps && ok()) {
    Fail(Invalid("it takes over %d steps to compile: lower its bounds, or give it fewer choices",
                 kMaxSteps));
  }
  return ok();
}

NodeId Builder::Fail(const absl::Status& error) {
  status_.Update(error);
  return kNever;
}

NodeId Builder::Make(const Node& node) {
  if (!Spend()) return kNever;
  nodes_.push_back(node);
  return static_cast<NodeId>(nodes_.size()) - 1;
}

absl::StatusOr<Grammar> Builder::Finish(NodeId start) && {
  RETURN_IF_ERROR(status_);
  if (!RemoveDeadEnds(nodes_, start)) return Invalid("no text can match it");
  nodes_.shrink_to_fit();
  return Grammar{std::move(nodes_), start};
}

}  // namespace bitsift::text::grammar
