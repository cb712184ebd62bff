// Lets long loops, deep inside a library, give up on work that nobody waits for any more.
#pragma once

#include <functional>
#include <utility>

namespace bitsift {

// While one lives, Interrupted() on its thread asks `is_unwanted`, which must be cheap.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> is_unwanted)
      : is_unwanted_(std::move(is_unwanted)), outer_(std::exchange(Innermost(), this)) {}
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope() { Innermost() = outer_; }

 private:
  friend bool Interrupted();

  static const InterruptionScope*& Innermost() {
    thread_local const InterruptionScope* scope = nullptr;
    return scope;
  }

  const std::function<bool()> is_unwanted_;
  const InterruptionScope* const outer_;
};

// Once this is true the caller should fail, and keep nothing of what it has half done.
inline bool Interrupted() {
  const InterruptionScope* scope = InterruptionScope::Innermost();
  return scope != nullptr && scope->is_unwanted_();
}

}  // namespace bitsift
