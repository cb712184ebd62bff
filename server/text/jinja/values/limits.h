// What keeps a template from taking the server's time, memory or stack.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "base/sharing/interruption.h"
#include "server/text/common/marked_text.h"
#include "server/text/jinja/values/error.h"

namespace bitsift::text::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxTextBytes = size_t{32} << 20;  // Of any string, and of the output.
inline constexpr size_t kMaxSteps = size_t{1} << 22;
inline constexpr int kMaxDepth = 200;

inline void CheckDepth(int depth) {
  if (depth > kMaxDepth) Fail("nested more than %d deep", kMaxDepth);
}

// Counts one level of recursion for as long as it lives.
class Nesting {
 public:
  explicit Nesting(int& depth) : depth_(depth) { CheckDepth(++depth_); }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

// The work that one rendering may still do. A step is a node of the template, an element of a list,
// or 64 bytes of text. All that is allocated is paid for, so this bounds memory too.
class Budget {
 public:
  void SpendSteps(size_t steps) { SpendBytes(std::min(steps, kMaxSteps + 1) * kStepBytes); }

  void SpendBytes(size_t bytes) {
    if (bytes > bytes_left_) Fail("took more than %d steps", kMaxSteps);
    bytes_left_ -= bytes;
    if (bytes_left_ >= next_check_) return;
    if (Interrupted()) Fail("was interrupted");
    next_check_ = bytes_left_ - std::min(bytes_left_, kStepsBetweenChecks * kStepBytes);
  }

  void Append(MarkedText& text, std::string_view more, bool marked = false) {
    Grow(text, more.size());
    text.Append(more, marked);
  }

  void Append(MarkedText& text, const MarkedText& more, ByteRange range) {
    Grow(text, range.size());
    const size_t marks = text.marks().size();
    text.Append(more, range);
    SpendBytes((text.marks().size() - marks) * sizeof(ByteRange));
  }

  void Append(MarkedText& text, const MarkedText& more) { Append(text, more, {0, more.size()}); }

 private:
  static constexpr size_t kStepBytes = 64;
  static constexpr size_t kStepsBetweenChecks = 4096;

  void Grow(const MarkedText& text, size_t bytes) {
    if (text.size() + bytes > kMaxTextBytes) Fail("made more than %d bytes of text", kMaxTextBytes);
    SpendBytes(bytes);
  }

  size_t bytes_left_ = kMaxSteps * kStepBytes;
  size_t next_check_ = bytes_left_;
};

}  // namespace bitsift::text::jinja
