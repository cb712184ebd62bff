// The two ways in which a vocabulary spells raw bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace bitsift::text {

// Byte-level BPE gives each byte a printable character: a space is "Ġ".
std::string ToByteLevel(std::string_view bytes);

// Nothing if the token has a character that stands for no byte.
std::optional<std::string> FromByteLevel(std::string_view token);

// Byte fallback has a token for each byte: a line feed is "<0x0A>".
std::string ToFallbackToken(uint8_t byte);
std::optional<uint8_t> FromFallbackToken(std::string_view token);

}  // namespace bitsift::text
