#pragma once

#include <string>

#include "absl/strings/str_replace.h"

namespace bitsift {

// Makes any text safe in an HTML element, or in an attribute's value between quotes.
inline std::string EscapeHtml(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace bitsift
