#include "server/text/tokenizer/bpe/byte_tokens.h"

#include <array>
#include <charconv>

#include "absl/strings/str_format.h"
#include "base/utf8.h"

namespace bitsift::text {
namespace {

constexpr int kUnprintableBytes = 68;

struct Alphabet {
  std::array<char32_t, 256> characters{};
  std::array<std::optional<uint8_t>, 256 + kUnprintableBytes> bytes{};
};

// Bytes that are printable in Latin-1 stand for themselves, and the rest count up from U+0100.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.characters[byte] = printable ? byte : spare++;
    alphabet.bytes[alphabet.characters[byte]] = std::optional<uint8_t>(byte);
  }
  return alphabet;
}();

}  // namespace

std::string ToByteLevel(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) token += ToUtf8(kAlphabet.characters[static_cast<uint8_t>(byte)]);
  return token;
}

std::optional<std::string> FromByteLevel(std::string_view token) {
  std::string bytes;
  for (size_t offset = 0; offset < token.size(); offset += CharacterLength(token[offset])) {
    const char32_t code = CharacterAt(token, offset).code;
    if (code >= kAlphabet.bytes.size() || !kAlphabet.bytes[code]) return std::nullopt;
    bytes += static_cast<char>(*kAlphabet.bytes[code]);
  }
  return bytes;
}

std::string ToFallbackToken(uint8_t byte) { return absl::StrFormat("<0x%02X>", byte); }

std::optional<uint8_t> FromFallbackToken(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return byte;
}

}  // namespace bitsift::text
