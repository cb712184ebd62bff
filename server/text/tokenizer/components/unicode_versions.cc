#include "server/text/tokenizer/components/unicode_versions.h"

#include <algorithm>
#include <span>

#include "server/text/tokenizer/components/unicode_tables.h"

namespace bitsift::text {
namespace {

const CodeRange* FindRange(std::span<const CodeRange> ranges, char32_t code) {
  if (code < ranges.front().first) return nullptr;
  const auto range = std::ranges::lower_bound(ranges, code, {}, &CodeRange::last);
  return range == ranges.end() || code < range->first ? nullptr : &*range;
}

}  // namespace

char32_t StandInFor(char32_t code) {
  const CodeRange* range = FindRange(kStandIns, code);
  return range == nullptr ? code : range->stand_in;
}

bool EscapesNormalization(char32_t code) {
  return FindRange(kUnnormalized, code) != nullptr || FindRange(kStandIns, code) != nullptr;
}

}  // namespace bitsift::text
