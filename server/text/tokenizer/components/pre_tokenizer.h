#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/text/tokenizer/components/pattern.h"

namespace bitsift::text {

// Splits text into words (pre-tokens), which no BPE merge crosses. Each step splits or rewrites the
// pieces from the step before. ByteLevel, Digits and Metaspace of tokenizer.json are all
// combinations of the two kinds of step here.
struct PreTokenizer {
  // Cuts at each match of a pattern.
  struct Split {
    // What becomes of the matches.
    enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

    TextPattern pattern;
    Behavior behavior = Behavior::kIsolated;
    bool invert = false;  // What lies between matches counts as the matches.
  };

  // Writes each space as `space`, and may prepend one to a piece that starts with none.
  struct Metaspace {
    enum class Prepend { kNever, kFirst, kAlways };

    std::string space;
    Prepend prepend = Prepend::kAlways;
  };

  using Visitor = absl::FunctionRef<void(std::string_view word)>;

  // `at_start` says that nothing, not even an added token, comes before this text.
  absl::Status ForEachWord(std::string_view text, bool at_start, Visitor visit) const;

  std::vector<std::variant<Split, Metaspace>> steps;
};

}  // namespace bitsift::text
