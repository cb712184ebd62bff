#include "server/text/tokenizer/components/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/status.h"
#include "base/utf8.h"
#include "server/text/tokenizer/components/unicode_versions.h"

namespace bitsift::text {
namespace {

constexpr size_t kMaxNormalizedBytes = size_t{256} << 20;
constexpr size_t kLongestDecomposition = 18;  // Of U+FDFA.
// U+11A7 composes with no Hangul syllable, but utf8proc 2.8 drops it after one.
constexpr char32_t kHangulOYae = 0x11A7;

absl::Status CheckSize(const MarkedText& text) {
  if (text.size() <= kMaxNormalizedBytes) return absl::OkStatus();
  return Invalid("the text grows past %d bytes when it is normalized", kMaxNormalizedBytes);
}

int CombiningClass(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_map does all this in one call, but takes quadratic time to order a long run of accents.
std::string ToNormalForm(std::string_view text, const Normalizer::NormalForm& form) {
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<utf8proc_int32_t> codes;
  for (size_t offset = 0; offset < text.size(); offset += CharacterLength(text[offset])) {
    std::array<utf8proc_int32_t, kLongestDecomposition> parts{};
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(CharacterAt(text, offset).code),
                                parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if(run, codes.end(), CombiningClass);
    const auto run_end = std::find_if_not(run, codes.end(), CombiningClass);
    std::stable_sort(run, run_end,
                     [](auto a, auto b) { return CombiningClass(a) < CombiningClass(b); });
    run = run_end;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  std::string result;
  for (const utf8proc_int32_t code : codes) result += ToUtf8(code);
  return result;
}

// The end of the segment that starts at `begin`: the next character that nothing before it affects,
// so that segments can be normalized separately.
size_t EndOfSegment(std::string_view text, size_t begin) {
  size_t end = begin + CharacterLength(text[begin]);
  if (EscapesNormalization(CharacterAt(text, begin).code)) return end;
  while (end < text.size()) {
    const auto [code, length] = CharacterAt(text, end);
    if (code < 0x80 || code == kHangulOYae || EscapesNormalization(code)) break;
    end += length;
  }
  return end;
}

// The length in bytes of the whole characters that both texts start with.
size_t CommonPrefix(std::string_view a, std::string_view b) {
  size_t size = std::ranges::mismatch(a, b).in1 - a.begin();
  while (size < a.size() && (a[size] & 0xC0) == 0x80) --size;
  return size;
}

absl::StatusOr<MarkedText> ApplyStep(const Normalizer::NormalForm& form, const MarkedText& text) {
  MarkedText result;
  size_t copied = 0;
  for (ByteRange segment; segment.end < text.size();) {
    segment = {segment.end, EndOfSegment(text.view(), segment.end)};
    if (segment.size() == 1) continue;
    if (EscapesNormalization(CharacterAt(text.view(), segment.begin).code)) continue;
    const std::string normal = ToNormalForm(text.view(segment), form);
    if (normal == text.view(segment)) continue;
    // The segment may start with the end of a control token, which a message must not mark.
    const size_t kept = CommonPrefix(normal, text.view(segment));
    result.Append(text, {copied, segment.begin + kept});
    result.Append(std::string_view(normal).substr(kept),
                  text.AnyMarked({segment.begin + kept, segment.end}));
    copied = segment.end;
    RETURN_IF_ERROR(CheckSize(result));
  }
  result.Append(text, {copied, text.size()});
  return result;
}

absl::StatusOr<MarkedText> ApplyStep(const Normalizer::Prepend& prepend, const MarkedText& text) {
  MarkedText result(text.empty() ? "" : prepend.prefix);
  result.Append(text);
  return result;
}

absl::StatusOr<MarkedText> ApplyStep(const Normalizer::Replace& replace, const MarkedText& text) {
  MarkedText result;
  size_t copied = 0;
  RETURN_IF_ERROR(replace.pattern.ForEachMatch(text.view(), [&](ByteRange match) {
    result.Append(text, {copied, match.begin});
    result.Append(replace.content, text.AnyMarked(match));
    copied = match.end;
    return CheckSize(result);
  }));
  result.Append(text, {copied, text.size()});
  return result;
}

}  // namespace

absl::StatusOr<MarkedText> Normalizer::Apply(MarkedText text) const {
  for (const auto& step : steps) {
    ASSIGN_OR_RETURN(text, std::visit([&](const auto& s) { return ApplyStep(s, text); }, step));
  }
  return text;
}

}  // namespace bitsift::text
