// From bytes to text, and the characters of UTF-8.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

// The text of a file's bytes, whichever editor saved it: lines end in "\n", and a byte order mark
// (BOM) is dropped from the start of each line, since files get concatenated. Fails as CheckUtf8
// does.
absl::StatusOr<std::string> DecodeText(std::string_view what, std::string_view bytes);

// ReadFile, then DecodeText. Errors name the path; a missing file is NOT_FOUND.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// Refuses invalid UTF-8, and NUL bytes, since UTF-16 could otherwise pass for UTF-8. The error
// calls the input `what`, and gives the line.
absl::Status CheckUtf8(std::string_view what, std::string_view bytes);

// `text` with a space for each control character, so that printing it sends a terminal no escape
// codes.
std::string Printable(std::string text);

// The offset of the first byte that is not valid UTF-8, if any.
std::optional<size_t> FindInvalidUtf8(std::string_view text);

// `text` without its invalid UTF-8, such as a message has where it truncates a quotation.
std::string WholeCharacters(std::string_view text);

// How many bytes the character that starts with `lead` has.
inline size_t CharacterLength(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
}

// How many leading bytes could belong to one character: CharacterLength(bytes[0]) if the character
// is complete, fewer if it is truncated, and 0 if bytes[0] starts none. `bytes` is not empty.
size_t ValidPrefixLength(std::string_view bytes);

struct CodePoint {
  char32_t code = 0;
  size_t length = 0;  // In bytes.
};

// The character that starts, or ends, at `offset`. `text` is valid UTF-8.
CodePoint CharacterAt(std::string_view text, size_t offset);
CodePoint CharacterBefore(std::string_view text, size_t offset);

std::string ToUtf8(char32_t code);

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t code);

// As std::string_view::find, but in linear time whatever the needle.
size_t FindText(std::string_view text, std::string_view needle, size_t from = 0);

}  // namespace bitsift
