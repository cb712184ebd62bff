// A grammar as a deterministic automaton over bytes, whose states are built lazily.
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

namespace bitsift::text::grammar {

using State = int32_t;

inline constexpr State kDead = 0;  // The text can no longer match.

// The grammar is a pushdown automaton, and a state here is the set of its configurations after the
// text so far: each node that may have been reached, with the rule calls that may be open there.
// The call stacks form a graph-structured stack, as in GLR parsing, since a recursive union whose
// options start alike has exponentially many stacks. Not thread-safe.
class Automaton {
 public:
  explicit Automaton(std::shared_ptr<const Grammar> grammar);

  State start() const { return start_; }
  bool Accepts(State state) const;

  State Next(State state, uint8_t byte) {
    const State known = table_[static_cast<size_t>(state) * class_count_ + classes_[byte]];
    return known != kUnknown ? known : AddTransition(state, byte);
  }

  // Limits the work on new states, of which an ambiguous grammar has very many, or large ones. Past
  // the limit, exhausted() is true and Next gives kDead for any transition not yet in the table.
  void AllowSteps(int64_t steps) { steps_left_ = steps; }
  bool exhausted() const { return steps_left_ < 0; }

  // The state here that equals `state` of `other`, an automaton of the same grammar.
  State Import(const Automaton& other, State state);

  // An estimate of the automaton's memory, without the grammar's.
  size_t bytes() const;

 private:
  // The id of a set of call stacks. The set is stored as Configs: each node to which an innermost
  // call may return, with the set of stacks below that call.
  using Stack = int32_t;
  using Config = std::pair<NodeId, Stack>;

  static constexpr State kUnknown = -1;
  static constexpr Stack kEmpty = 0;
  static constexpr Config kNoCall = {kNever, kEmpty};  // stands for the empty stack in a set

  State AddTransition(State state, uint8_t byte);
  // The state for the epsilon closure of `unvisited_`: follows choices, calls and returns until
  // each configuration is at a byte or at the end of the text.
  State Closure();
  Stack InternStack(std::vector<Config> returns);
  // Sorts `configs`, and leaves one for each node, with the union of that node's stacks.
  void Merge(std::vector<Config>& configs, int depth = 0);

  std::shared_ptr<const Grammar> grammar_;
  // Bytes that no node tells apart share a class.
  std::array<uint8_t, 256> classes_ = {};
  int class_count_ = 0;
  std::vector<State> table_;  // [state][class of byte]

  absl::node_hash_map<std::vector<Config>, State> states_;  // keys are sorted
  std::vector<const std::vector<Config>*> configs_;         // by State
  size_t config_count_ = 0;                                 // in all states and stacks, for bytes()
  absl::node_hash_map<std::vector<Config>, Stack> stack_ids_;  // keys have passed Merge
  std::vector<const std::vector<Config>*> stacks_;  // by Stack; a set follows those below it
  absl::flat_hash_map<std::pair<Stack, Stack>, Stack> unions_;
  State start_ = kDead;
  int64_t steps_left_ = INT64_MAX;

  // Scratch for Closure, kept for its capacity.
  std::vector<Config> unvisited_;
  absl::flat_hash_set<Config> visited_;
};

}  // namespace bitsift::text::grammar
