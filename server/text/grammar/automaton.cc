#include "server/text/grammar/automaton.h"

#include <algorithm>
#include <bitset>
#include <map>

#include "base/check.h"

namespace bitsift::text::grammar {

Automaton::Automaton(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) {
  std::bitset<257> starts_class;
  for (const Node& node : grammar_->nodes) {
    if (node.kind == Node::Kind::kByte) starts_class.set(node.first).set(node.last + 1);
  }
  for (int byte = 1; byte < 256; ++byte) {
    classes_[byte] = classes_[byte - 1] + (starts_class[byte] ? 1 : 0);
  }
  class_count_ = classes_.back() + 1;
  InternStack({kNoCall});  // kEmpty
  Closure();               // kDead
  unvisited_ = {{grammar_->start, kEmpty}};
  start_ = Closure();
}

bool Automaton::Accepts(State state) const {
  // Configurations are sorted, and the accepting one sorts first.
  return state != kDead && configs_[state]->front() == Config(kEnd, kEmpty);
}

State Automaton::AddTransition(State state, uint8_t byte) {
  if (exhausted()) return kDead;
  steps_left_ -= std::ssize(*configs_[state]);
  for (const auto& [id, stack] : *configs_[state]) {
    const Node& node = grammar_->nodes[id];
    if (node.kind == Node::Kind::kByte && node.first <= byte && byte <= node.last) {
      unvisited_.emplace_back(node.next, stack);
    }
  }
  const State next = Closure();
  if (exhausted()) return kDead;
  return table_[static_cast<size_t>(state) * class_count_ + classes_[byte]] = next;
}

State Automaton::Closure() {
  std::vector<Config> closed;
  visited_.clear();
  while (!unvisited_.empty() && --steps_left_ >= 0) {
    const auto [id, stack] = unvisited_.back();
    unvisited_.pop_back();
    if (id == kNever || !visited_.emplace(id, stack).second) continue;
    const Node& node = grammar_->nodes[id];
    if (node.kind == Node::Kind::kEither) {
      unvisited_.insert(unvisited_.end(), {{node.next, stack}, {node.other, stack}});
    } else if (node.kind == Node::Kind::kCall) {
      unvisited_.emplace_back(node.other, InternStack({{node.next, stack}}));
    } else if (node.kind == Node::Kind::kEnd) {
      if (stacks_[stack]->front() == kNoCall) closed.emplace_back(kEnd, kEmpty);
      unvisited_.insert(unvisited_.end(), stacks_[stack]->begin(), stacks_[stack]->end());
    } else {
      closed.emplace_back(id, stack);
    }
  }
  unvisited_.clear();
  Merge(closed);
  if (exhausted()) return kDead;

  const auto [entry, is_new] = states_.try_emplace(std::move(closed), configs_.size());
  if (is_new) {
    configs_.push_back(&entry->first);
    config_count_ += entry->first.capacity();
    table_.resize(table_.size() + class_count_, kUnknown);
    steps_left_ -= class_count_;
  }
  return entry->second;
}

Automaton::Stack Automaton::InternStack(std::vector<Config> returns) {
  const auto [entry, is_new] = stack_ids_.try_emplace(std::move(returns), stacks_.size());
  if (is_new) {
    stacks_.push_back(&entry->first);
    config_count_ += entry->first.capacity();
  }
  return entry->second;
}

void Automaton::Merge(std::vector<Config>& configs, int depth) {
  constexpr int kMaxDepth = 1000;  // of this recursion
  if (depth == kMaxDepth) steps_left_ = -1;
  steps_left_ -= std::ssize(configs);
  std::ranges::sort(configs);
  size_t kept = 0;
  for (size_t i = 0; i < configs.size() && !exhausted(); ++i) {
    if (kept == 0 || configs[kept - 1].first != configs[i].first) {
      configs[kept++] = configs[i];
      continue;
    }
    Stack& merged = configs[kept - 1].second;
    const std::pair both(merged, configs[i].second);
    if (both.first == both.second) continue;
    if (!unions_.contains(both)) {
      std::vector<Config> returns = *stacks_[both.first];
      returns.insert(returns.end(), stacks_[both.second]->begin(), stacks_[both.second]->end());
      Merge(returns, depth + 1);
      if (exhausted()) return;
      unions_[both] = InternStack(std::move(returns));
    }
    merged = unions_[both];
  }
  configs.resize(kept);
}

State Automaton::Import(const Automaton& other, State state) {
  DCHECK(other.grammar_ == grammar_);
  // From the ids of the stacks that `state` reaches in `other` to the ids here. The map's ascending
  // order translates each stack after those below it.
  std::map<Stack, Stack> ours;
  for (std::vector<Config> left = *other.configs_[state]; !left.empty();) {
    const Stack stack = left.back().second;
    left.pop_back();
    if (!ours.emplace(stack, kEmpty).second) continue;
    left.insert(left.end(), other.stacks_[stack]->begin(), other.stacks_[stack]->end());
  }
  const auto translated = [&ours](std::vector<Config> configs) {
    for (auto& [id, stack] : configs) stack = ours[stack];
    return configs;
  };
  for (auto& [theirs, stack] : ours) stack = InternStack(translated(*other.stacks_[theirs]));
  unvisited_ = translated(*other.configs_[state]);
  return Closure();
}

size_t Automaton::bytes() const {
  constexpr size_t kSetOverhead = 64;
  const size_t scratch = unvisited_.capacity() + visited_.capacity();
  return sizeof(State) * table_.capacity() + kSetOverhead * (configs_.size() + stacks_.size()) +
         sizeof(Config) * (config_count_ + 2 * unions_.capacity() + scratch);
}

}  // namespace bitsift::text::grammar
