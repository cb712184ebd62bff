// A grammar as a table of states, which is filled in as bytes come.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "server/text/grammar/grammar.h"

namespace bitsift::grammar {

using State = int32_t;

inline constexpr State kDead = 0;  // The text can no longer match.

// A state is every way to read the text so far: a node, and the calls that are open. Not
// thread-safe.
class Automaton {
 public:
  explicit Automaton(std::shared_ptr<const Grammar> grammar);

  State start() const { return start_; }
  bool Accepts(State state) const;

  State Next(State state, uint8_t byte) {
    const State known = table_[static_cast<size_t>(state) * class_count_ + classes_[byte]];
    return known != kUnknown ? known : Explore(state, byte);
  }

  // An ambiguous grammar has very many states, or large ones. Once this many steps have gone on new
  // ones, Next gives kDead for them, and exhausted() says so.
  void AllowSteps(int64_t steps) { steps_left_ = steps; }
  bool exhausted() const { return steps_left_ < 0; }

  // The same state, from another automaton of this grammar.
  State Import(const Automaton& other, State state);

  // About how much memory it holds, apart from the grammar.
  size_t bytes() const;

 private:
  using Stack = int32_t;
  using Reading = std::pair<NodeId, Stack>;

  static constexpr State kUnknown = -1;
  static constexpr Stack kEmpty = 0;

  State Explore(State state, uint8_t byte);
  // The state of the readings in `unvisited_`, once each has gone on to a byte or the text's end.
  State Settle();
  Stack Push(Reading after_call);

  std::shared_ptr<const Grammar> grammar_;
  // Bytes that no node tells apart share a class.
  std::array<uint8_t, 256> classes_ = {};
  int class_count_ = 0;
  std::vector<State> table_;

  absl::node_hash_map<std::vector<Reading>, State> states_;  // each sorted
  std::vector<const std::vector<Reading>*> readings_;
  size_t reading_count_ = 0;
  // Where each stack's innermost call goes on, with the stack below it.
  std::vector<Reading> stacks_ = {{kNever, kEmpty}};
  absl::flat_hash_map<Reading, Stack> stack_ids_;
  State start_ = kDead;
  int64_t steps_left_ = INT64_MAX;

  // Members only so that they keep their capacity.
  std::vector<Reading> unvisited_;
  absl::flat_hash_set<Reading> visited_;
};

}  // namespace bitsift::grammar
