#include "server/text/common/marked_text.h"

#include <algorithm>

#include "base/check.h"

namespace bitsift::text {

bool MarkedText::AnyMarked(ByteRange range) const {
  const std::span<const ByteRange> later = MarksEndingAfter(range.begin);
  return !later.empty() && later.front().begin < range.end;
}

void MarkedText::Append(std::string_view text, bool marked) {
  if (marked) Mark({size(), size() + text.size()});
  text_ += text;
}

void MarkedText::Append(const MarkedText& other, ByteRange range) {
  DCHECK(range.begin <= range.end && range.end <= other.size());
  for (const ByteRange& mark : other.MarksEndingAfter(range.begin)) {
    if (mark.begin >= range.end) break;
    Mark({size() + std::max(mark.begin, range.begin) - range.begin,
          size() + std::min(mark.end, range.end) - range.begin});
  }
  text_ += other.view(range);
}

MarkedText MarkedText::Substring(ByteRange range) const {
  MarkedText part;
  part.Append(*this, range);
  return part;
}

std::span<const ByteRange> MarkedText::MarksEndingAfter(size_t offset) const {
  const auto ends_before = [offset](const ByteRange& mark) { return mark.end <= offset; };
  return {std::partition_point(marks_.begin(), marks_.end(), ends_before), marks_.end()};
}

void MarkedText::Mark(ByteRange range) {
  if (range.size() == 0) return;
  if (!marks_.empty() && marks_.back().end == range.begin) {
    marks_.back().end = range.end;
  } else {
    marks_.push_back(range);
  }
}

}  // namespace bitsift::text
