#include "clients/cpp/utf8.h"

#include <utf8proc.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace bitsift {

absl::Status CheckUtf8(std::string_view what, std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    return Invalid("%s has NUL bytes, as UTF-16 and binary files do: expected UTF-8 text", what);
  }
  const auto* const bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  int64_t line = 1;
  for (utf8proc_ssize_t offset = 0; offset < std::ssize(text);) {
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length =
        utf8proc_iterate(bytes + offset, std::ssize(text) - offset, &character);
    if (length < 0) {
      return Invalid("%s is not UTF-8: line %d has the byte 0x%02X", what, line, bytes[offset]);
    }
    line += character == '\n';
    offset += length;
  }
  return absl::OkStatus();
}

std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

}  // namespace bitsift
