#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/text/common/marked_text.h"

struct pcre2_real_code_8;

namespace bitsift::text {

// What a tokenizer splits on or replaces: a fixed string, or a regular expression written for
// Oniguruma and run by PCRE2. Thread-safe.
class TextPattern {
 public:
  using Visitor = absl::FunctionRef<absl::Status(ByteRange match)>;

  TextPattern() = default;

  // `text` is not empty.
  static TextPattern Literal(std::string text);

  // Syntax that the two engines read differently is UNIMPLEMENTED.
  static absl::StatusOr<TextPattern> Regex(const std::string& expression);

  // Visits the matches in valid UTF-8 from left to right, until `visit` fails.
  absl::Status ForEachMatch(std::string_view text, Visitor visit) const;

 private:
  absl::Status ForEachRegexMatch(std::string_view text, Visitor visit) const;

  std::string literal_;
  std::shared_ptr<pcre2_real_code_8> regex_;
};

}  // namespace bitsift::text
