#include "server/text/grammar/automaton.h"

#include <algorithm>
#include <bitset>
#include <map>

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
  StackOf({kNoCall});  // kEmpty
  Settle();            // kDead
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
      unvisited_.emplace_back(node.other, StackOf({{node.next, stack}}));
    } else if (node.kind == Node::Kind::kEnd) {
      if (stacks_[stack]->front() == kNoCall) settled.emplace_back(kEnd, kEmpty);
      unvisited_.insert(unvisited_.end(), stacks_[stack]->begin(), stacks_[stack]->end());
    } else {
      settled.emplace_back(id, stack);
    }
  }
  unvisited_.clear();
  Merge(settled);
  if (exhausted()) return kDead;

  const auto [entry, is_new] = states_.try_emplace(std::move(settled), readings_.size());
  if (is_new) {
    readings_.push_back(&entry->first);
    reading_count_ += entry->first.capacity();
    table_.resize(table_.size() + class_count_, kUnknown);
    steps_left_ -= class_count_;
  }
  return entry->second;
}

Automaton::Stack Automaton::StackOf(std::vector<Reading> returns) {
  const auto [entry, is_new] = stack_ids_.try_emplace(std::move(returns), stacks_.size());
  if (is_new) {
    stacks_.push_back(&entry->first);
    reading_count_ += entry->first.capacity();
  }
  return entry->second;
}

void Automaton::Merge(std::vector<Reading>& readings, int depth) {
  constexpr int kMaxDepth = 1000;  // of this recursion
  if (depth == kMaxDepth) steps_left_ = -1;
  steps_left_ -= std::ssize(readings);
  std::ranges::sort(readings);
  size_t kept = 0;
  for (size_t i = 0; i < readings.size() && !exhausted(); ++i) {
    if (kept == 0 || readings[kept - 1].first != readings[i].first) {
      readings[kept++] = readings[i];
      continue;
    }
    Stack& merged = readings[kept - 1].second;
    const std::pair both(merged, readings[i].second);
    if (both.first == both.second) continue;
    if (!unions_.contains(both)) {
      std::vector<Reading> returns = *stacks_[both.first];
      returns.insert(returns.end(), stacks_[both.second]->begin(), stacks_[both.second]->end());
      Merge(returns, depth + 1);
      if (exhausted()) return;
      unions_[both] = StackOf(std::move(returns));
    }
    merged = unions_[both];
  }
  readings.resize(kept);
}

State Automaton::Import(const Automaton& other, State state) {
  std::map<Stack, Stack> ours;
  for (std::vector<Reading> left = *other.readings_[state]; !left.empty();) {
    const Stack stack = left.back().second;
    left.pop_back();
    if (!ours.emplace(stack, kEmpty).second) continue;
    left.insert(left.end(), other.stacks_[stack]->begin(), other.stacks_[stack]->end());
  }
  const auto translated = [&ours](std::vector<Reading> readings) {
    for (auto& [id, stack] : readings) stack = ours[stack];
    return readings;
  };
  for (auto& [theirs, stack] : ours) stack = StackOf(translated(*other.stacks_[theirs]));
  unvisited_ = translated(*other.readings_[state]);
  return Settle();
}

size_t Automaton::bytes() const {
  constexpr size_t kSetOverhead = 64;
  return sizeof(State) * table_.size() + kSetOverhead * (readings_.size() + stacks_.size()) +
         sizeof(Reading) * (reading_count_ + 2 * unions_.size());
}

}  // namespace bitsift::grammar
