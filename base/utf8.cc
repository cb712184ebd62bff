#include "base/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/ascii.h"
#include "base/check.h"
#include "base/files.h"
#include "base/status.h"

namespace bitsift {
namespace {

utf8proc_ssize_t Iterate(std::string_view text, size_t offset, utf8proc_int32_t* code) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + offset),
                          static_cast<utf8proc_ssize_t>(text.size() - offset), code);
}

bool IsAscii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

// The line of the byte at `offset`, counted from 1. A line ends in LF, CRLF or CR.
int64_t LineOfByte(std::string_view bytes, size_t offset) {
  int64_t line = 1;
  for (size_t at = 0; at < offset; ++at) {
    line += bytes[at] == '\n' || (bytes[at] == '\r' && bytes[at + 1] != '\n');
  }
  return line;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string_view what, std::string_view bytes) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  RETURN_IF_ERROR(CheckUtf8(what, bytes));
  std::string text;
  text.reserve(bytes.size());
  while (true) {
    while (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
    const size_t length =
        std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; }) - bytes.begin();
    text += bytes.substr(0, length);
    bytes.remove_prefix(length);
    if (bytes.empty()) return text;
    text += '\n';
    bytes.remove_prefix(bytes.starts_with("\r\n") ? 2 : 1);
  }
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return DecodeText(path.string(), bytes);
}

absl::Status CheckUtf8(std::string_view what, std::string_view bytes) {
  if (const size_t nul = bytes.find('\0'); nul != std::string_view::npos) {
    return Invalid("%s is not UTF-8 text: line %d has NUL bytes, as UTF-16 and binary files do",
                   what, LineOfByte(bytes, nul));
  }
  const std::optional<size_t> invalid = FindInvalidUtf8(bytes);
  if (!invalid) return absl::OkStatus();
  return Invalid("%s is not UTF-8: line %d has the byte 0x%02X", what, LineOfByte(bytes, *invalid),
                 static_cast<unsigned char>(bytes[*invalid]));
}

std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

std::optional<size_t> FindInvalidUtf8(std::string_view text) {
  for (size_t offset = 0; offset < text.size(); offset += CharacterLength(text[offset])) {
    utf8proc_int32_t code = 0;
    if (!IsAscii(text[offset]) && Iterate(text, offset, &code) < 0) return offset;
  }
  return std::nullopt;
}

std::string WholeCharacters(std::string_view text) {
  std::string whole;
  while (const std::optional<size_t> invalid = FindInvalidUtf8(text)) {
    whole += text.substr(0, *invalid);
    text.remove_prefix(*invalid + 1);
  }
  return whole.append(text);
}

size_t ValidPrefixLength(std::string_view bytes) {
  DCHECK(!bytes.empty());
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  int high = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  size_t length = 1;
  for (; length < std::min(bytes.size(), CharacterLength(bytes[0])); ++length) {
    const auto byte = static_cast<unsigned char>(bytes[length]);
    if (byte < low || byte > high) break;
    low = 0x80;
    high = 0xBF;
  }
  return length;
}

CodePoint CharacterAt(std::string_view text, size_t offset) {
  if (IsAscii(text[offset])) return {static_cast<char32_t>(text[offset]), 1};
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t length = Iterate(text, offset, &code);
  return {static_cast<char32_t>(code), static_cast<size_t>(length)};
}

CodePoint CharacterBefore(std::string_view text, size_t offset) {
  DCHECK(offset > 0 && offset <= text.size());
  do {
    --offset;
  } while ((text[offset] & 0xC0) == 0x80);
  return CharacterAt(text, offset);
}

std::string ToUtf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t length =
      utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

bool IsWhiteSpace(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

size_t FindText(std::string_view text, std::string_view needle, size_t from) {
  if (needle.empty()) return from;
  if (from >= text.size()) return std::string_view::npos;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

}  // namespace bitsift
