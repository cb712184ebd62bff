#include "server/text/grammar/characters.h"

#include <algorithm>

namespace bitsift::text::grammar {

CharSet::CharSet(std::vector<CodeRange> ranges) {
  std::ranges::sort(ranges);
  for (const CodeRange& range : ranges) {
    if (!ranges_.empty() && range.first <= ranges_.back().last + 1) {
      ranges_.back().last = std::max(ranges_.back().last, range.last);
    } else {
      ranges_.push_back(range);
    }
  }
}

CharSet CharSet::operator~() const {
  CharSet gaps;
  char32_t first = 0;
  for (const CodeRange& range : ranges_) {
    if (first < range.first) gaps.ranges_.push_back({first, range.first - 1});
    first = range.last + 1;
  }
  if (first <= kLastCode) gaps.ranges_.push_back({first, kLastCode});
  return gaps;
}

CharSet CharSet::operator&(const CharSet& other) const {
  CharSet common;
  for (const CodeRange& ours : ranges_) {
    for (const CodeRange& theirs : other.ranges_) {
      const CodeRange both = {std::max(ours.first, theirs.first), std::min(ours.last, theirs.last)};
      if (both.first <= both.last) common.ranges_.push_back(both);
    }
  }
  return common;
}

NodeId Digits(Builder& builder, CodeRange numbers, int count, int bits, DigitEncoder encode,
              NodeId next) {
  if (count == 1) return encode(0, numbers, next);
  const auto [first, last] = numbers;
  const int shift = bits * (count - 1);
  const char32_t low = (1U << shift) - 1;
  // Either the first digit is fixed, or all the others are free.
  if (first >> shift == last >> shift || ((first & low) == 0 && (last & low) == low)) {
    return encode(count - 1, {first >> shift, last >> shift},
                  Digits(builder, {first & low, last & low}, count - 1, bits, encode, next));
  }
  const char32_t split = (first & low) != 0 ? (first | low) + 1 : last & ~low;
  return builder.Either(Digits(builder, {first, split - 1}, count, bits, encode, next),
                        Digits(builder, {split, last}, count, bits, encode, next));
}

NodeId Utf8Character(Builder& builder, const CharSet& characters, NodeId next) {
  static const struct {
    CharSet codes;
    int bytes;
    uint8_t lead;
  } kForms[] = {{{{0, 0x7F}}, 1, 0},
                {{{0x80, 0x7FF}}, 2, 0xC0},
                {{{0x800, 0xD7FF}, {0xE000, 0xFFFF}}, 3, 0xE0},
                {{{0x10000, CharSet::kLastCode}}, 4, 0xF0}};
  NodeId options = kNever;
  for (const auto& form : kForms) {
    const auto encode = [&](int place, CodeRange digits, NodeId then) {
      const uint8_t mark = place == form.bytes - 1 ? form.lead : 0x80;
      return builder.Byte(mark | digits.first, mark | digits.last, then);
    };
    const CharSet codes = characters & form.codes;
    for (const CodeRange& range : codes.ranges()) {
      options = builder.Either(options, Digits(builder, range, form.bytes, 6, encode, next));
    }
  }
  return options;
}

}  // namespace bitsift::text::grammar
