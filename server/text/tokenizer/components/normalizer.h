#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/common/marked_text.h"
#include "server/text/tokenizer/components/pattern.h"

namespace bitsift::text {

// The normalizer of a tokenizer.json. Text that is made from marked bytes is marked.
struct Normalizer {
  // NFC, NFD, NFKC or NFKD.
  struct NormalForm {
    bool compose = false;
    bool compatibility = false;
  };
  struct Prepend {
    std::string prefix;
  };
  struct Replace {
    TextPattern pattern;
    std::string content;
  };

  absl::StatusOr<MarkedText> Apply(MarkedText text) const;

  std::vector<std::variant<NormalForm, Prepend, Replace>> steps;
};

}  // namespace bitsift::text
