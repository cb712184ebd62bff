#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitsift {

// The bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

// A string that knows which of its bytes came from a chat message. The marks follow those bytes
// through the template and the normalizer, to where the tokenizer looks for control tokens.
class MarkedText {
 public:
  MarkedText() = default;
  explicit MarkedText(std::string_view text, bool marked = false) { Append(text, marked); }

  std::string_view view() const { return text_; }
  std::string_view view(ByteRange range) const { return view().substr(range.begin, range.size()); }
  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }

  // Sorted, and no two touch.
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

}  // namespace bitsift
