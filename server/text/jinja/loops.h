// What keeps a template's loops from costing more than they do. Jinja has no `break` by default, so
// templates search with a loop over all the messages that idles once a flag is set. Gemma 4's does
// that for each message, which is quadratic.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/parser/syntax.h"

namespace bitsift::text::jinja {

// The items of a loop: a list, or a range whose numbers are made only when they are needed.
class LoopItems {
 public:
  explicit LoopItems(Value list) : list_(std::move(list)), size_(std::ssize(list_.items())) {}

  // `call` is one of range.
  static LoopItems Range(const Call& call);

  int64_t size() const { return size_; }
  // Undefined outside the items.
  Value At(int64_t index) const;

 private:
  LoopItems() = default;

  Value list_;  // undefined for a range
  int64_t start_ = 0;
  int64_t step_ = 0;
  int64_t size_ = 0;
};

// Whether evaluating `expression` changes nothing, and reads no variable that `loop` sets for a
// pass.
bool IsLoopInvariant(const Expression& expression, const Statement& loop);

}  // namespace bitsift::text::jinja
