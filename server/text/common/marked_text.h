#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitsift::text {

// The bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

// A string with taint tracking: a byte is marked if it came from a chat message. Marks follow their
// bytes through the template and the normalizer. The tokenizer matches no control token that
// overlaps a mark, so a message cannot inject one.
class MarkedText {
 public:
  MarkedText() = default;
  explicit MarkedText(std::string_view text, bool marked = false) { Append(text, marked); }

  std::string_view view() const { return text_; }
  std::string_view view(ByteRange range) const { return view().substr(range.begin, range.size()); }
  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }

  // The marked ranges, sorted. No two overlap or touch.
  std::span<const ByteRange> marks() const { return marks_; }
  bool AnyMarked(ByteRange range) const;

  void Append(std::string_view text, bool marked = false);
  void Append(const MarkedText& other, ByteRange range);
  void Append(const MarkedText& other) { Append(other, {0, other.size()}); }

  MarkedText Substring(ByteRange range) const;

 private:
  std::span<const ByteRange> MarksEndingAfter(size_t offset) const;
  void Mark(ByteRange range);

  std::string text_;
  std::vector<ByteRange> marks_;
};

}  // namespace bitsift::text
