#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/reply/guide.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// Decides what a reply's next token may be: by its grammar, its budget for thinking, and its least
// length. A reply that none of them binds is free, and can be planned ahead. No method waits.
class Constraints {
 public:
  struct Options {
    std::optional<int64_t> thinking_budget;
    std::span<const int32_t> end_of_reasoning;  // must outlive this object
    bool in_reasoning = false;

    // No token of `end_ids` comes before `min_tokens`, unless nothing else may.
    int64_t min_tokens = 0;
    std::vector<int32_t> end_ids;      // sorted
    std::vector<int32_t> allowed_ids;  // as Steering::allowed_tokens
    int vocabulary = 0;
  };

  Constraints() = default;
  explicit Constraints(Options options) : options_(std::move(options)) {}

  // The constraints of another choice of the same request. This one must not have accepted a token.
  Constraints StartAnother() const;

  // From the next token on, the reply keeps to the guide's grammar, or to none if it is null.
  void Follow(std::shared_ptr<Guide> guide) { guide_ = std::move(guide); }
  bool follows_grammar() const { return guide_ != nullptr; }

  // A reply that calls tools is as long as its calls.
  void DropMinTokens() { options_.min_tokens = 0; }

  // Whether the reply may end with its next token.
  bool may_stop() const { return options_.min_tokens <= 1; }

  // Whether the next token needs NextFilter.
  bool active() const;

  // Nothing while a mask is being built. Valid until Accept.
  std::optional<model::TokenFilter> NextFilter() const;

  // NextFilter must be known. The lookahead takes the reply to stay in the part that it is in.
  std::unique_ptr<Lookahead> LookAhead() const;

  // `in_reasoning` is whether the reply is in its reasoning after the token, and `in_character`
  // whether the token ends inside a character, where reasoning is not cut off.
  void Accept(int32_t token, bool in_reasoning, bool in_character);

  absl::Status status() const { return guide_ ? guide_->status() : absl::OkStatus(); }

 private:
  class Ahead;

  bool ends_reasoning() const;
  model::TokenFilter WithoutEnds(model::TokenFilter filter) const;

  Options options_;  // whose counts go down as tokens come
  std::shared_ptr<Guide> guide_;
  int character_tokens_ = 0;  // so far, of a character that is unfinished
  size_t forced_ = 0;         // of `end_of_reasoning`

  // What the last filter refers to.
  mutable std::vector<int32_t> listed_;
  mutable std::vector<uint32_t> mask_;
};

}  // namespace bitsift::engine
