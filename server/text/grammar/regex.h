// Regular expressions, in the part of ECMAScript's syntax that a finite automaton can match.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/text/grammar/characters.h"

namespace bitsift::text::grammar {

inline constexpr int64_t kUnbounded = INT64_MAX;

struct Regex {
  enum class Kind { kSequence, kChoice, kCharacter, kRepeat };
  enum class Span { kWholeText, kAnywhere };

  // Errors name what is wrong or is not supported, and where.
  static absl::StatusOr<Regex> Parse(std::string_view pattern, Span span);

  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;  // a repeat has one
  CharSet characters;
  int64_t least = 0;
  int64_t most = 0;
};

// Matches one character of a set, in whatever way the text writes characters.
using CharEncoder = absl::FunctionRef<NodeId(const CharSet& characters, NodeId next)>;

NodeId MatchRegex(Builder& builder, const Regex& regex, CharEncoder encode, NodeId next);

}  // namespace bitsift::text::grammar
