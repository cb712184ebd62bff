#include "server/text/grammar/automaton.h"

#include <algorithm>
#include <bitset>

namespace bitsift::grammar {

Automaton::Automaton(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) {
  std::bitset<257> starts_class;
  for (const Node& node : grammar_->nodes) {
    if (node.kind == Node::Kind::kByte) starts_class.set(node.first).set(node.last + 1);
  }
  for (int byte = 1; byte < 256; ++byte) {
    classes_[byte] = classes_[byte - 1] + (starts_class[byte] ? 1 : 0);
  }
  class_count_ = classes_.back() + 1;
  Settle();  // kDead
  unvisited_ = {{grammar_->start, kEmpty}};
  start_ = Settle();
}

bool Automaton::Accepts(State state) const {
  // No reading sorts before this one.
  return state != kDead && readings_[state]->front() == Reading(kEnd, kEmpty);
}

State Automaton::Explore(State state, uint8_t byte) {
  if (exhausted()) return kDead;
  steps_left_ -= std::ssize(*readings_[state]);
  for (const auto& [id, stack] : *readings_[state]) {
    const Node& node = grammar_->nodes[id];
    if (node.kind == Node::Kind::kByte && node.first <= byte && byte <= node.last) {
      unvisited_.emplace_back(node.next, stack);
    }
  }
  const State next = Settle();
  if (exhausted()) return kDead;
  return table_[static_cast<size_t>(state) * class_count_ + classes_[byte]] = next;
}

State Automaton::Settle() {
  std::vector<Reading> settled;
  visited_.clear();
  while (!unvisited_.empty() && --steps_left_ >= 0) {
    const auto [id, stack] = unvisited_.back();
    unvisited_.pop_back();
    if (id == kNever || !visited_.emplace(id, stack).second) continue;
    const Node& node = grammar_->nodes[id];
    if (node.kind == Node::Kind::kEither) {
      unvisited_.insert(unvisited_.end(), {{node.next, stack}, {node.other, stack}});
    } else if (node.kind == Node::Kind::kCall) {
      unvisited_.emplace_back(node.other, Push({node.next, stack}));
    } else if (node.kind == Node::Kind::kEnd && stack != kEmpty) {
      unvisited_.push_back(stacks_[stack]);
    } else {
      settled.emplace_back(id, stack);
    }
  }
  unvisited_.clear();
  if (exhausted()) return kDead;

  std::ranges::sort(settled);
  const auto [entry, is_new] = states_.try_emplace(std::move(settled), readings_.size());
  if (is_new) {
    readings_.push_back(&entry->first);
    reading_count_ += entry->first.capacity();
    table_.resize(table_.size() + class_count_, kUnknown);
    steps_left_ -= class_count_;
  }
  return entry->second;
}

Automaton::Stack Automaton::Push(Reading after_call) {
  const auto [entry, is_new] = stack_ids_.try_emplace(after_call, stacks_.size());
  if (is_new) stacks_.push_back(after_call);
  return entry->second;
}

State Automaton::Import(const Automaton& other, State state) {
  absl::flat_hash_map<Stack, Stack> ours = {{kEmpty, kEmpty}};
  for (const auto& [id, stack] : *other.readings_[state]) {
    std::vector<Stack> lacking;
    for (Stack theirs = stack; !ours.contains(theirs); theirs = other.stacks_[theirs].second) {
      lacking.push_back(theirs);
    }
    for (; !lacking.empty(); lacking.pop_back()) {
      const auto [next, below] = other.stacks_[lacking.back()];
      const Stack pushed = Push({next, ours[below]});
      ours[lacking.back()] = pushed;
    }
    unvisited_.emplace_back(id, ours[stack]);
  }
  return Settle();
}

size_t Automaton::bytes() const {
  constexpr size_t kStateOverhead = 64;
  return sizeof(State) * table_.size() + kStateOverhead * readings_.size() +
         sizeof(Reading) * (reading_count_ + 3 * stacks_.size());
}

}  // namespace bitsift::grammar
