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

// A state is every way to read the text so far: each node that it may have reached, with the calls
// that may be open there. Stacks of calls are merged into a graph, since a recursive union whose
// options start alike has exponentially many. Not thread-safe.
class Automaton {
 public:
  explicit Automaton(std::shared_ptr<const Grammar> grammar);

  State start() const { return start_; }
  bool Accepts(State state) const;

  State Next(State state, uint8_t byte) {
    const State known = table_[static_cast<size_t>(state) * class_count_ + classes_[byte]];
    return known != kUnknown ? known : AddTransition(state, byte);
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
  // A set of stacks: each place where an innermost call may go on, with the set below that.
  using Stack = int32_t;
  using Config = std::pair<NodeId, Stack>;

  static constexpr State kUnknown = -1;
  static constexpr Stack kEmpty = 0;
  static constexpr Config kNoCall = {kNever, kEmpty};  // in a set that has the empty stack

  State AddTransition(State state, uint8_t byte);
  // The state of the readings in `unvisited_`, once each has gone on to a byte or the text's end.
  State Closure();
  Stack InternStack(std::vector<Config> returns);
  // Sorts them, and leaves one for each node.
  void Merge(std::vector<Config>& configs, int depth = 0);

  std::shared_ptr<const Grammar> grammar_;
  // Bytes that no node tells apart share a class.
  std::array<uint8_t, 256> classes_ = {};
  int class_count_ = 0;
  std::vector<State> table_;

  absl::node_hash_map<std::vector<Config>, State> states_;  // each sorted
  std::vector<const std::vector<Config>*> configs_;
  size_t config_count_ = 0;
  absl::node_hash_map<std::vector<Config>, Stack> stack_ids_;  // each merged
  std::vector<const std::vector<Config>*> stacks_;             // each after those below it
  absl::flat_hash_map<std::pair<Stack, Stack>, Stack> unions_;
  State start_ = kDead;
  int64_t steps_left_ = INT64_MAX;

  // Members only so that they keep their capacity.
  std::vector<Config> unvisited_;
  absl::flat_hash_set<Config> visited_;
};

}  // namespace bitsift::grammar
