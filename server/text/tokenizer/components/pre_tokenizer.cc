#include "server/text/tokenizer/components/pre_tokenizer.h"

#include <span>

#include "base/status.h"

namespace bitsift::text {
namespace {

using Split = PreTokenizer::Split;
using Metaspace = PreTokenizer::Metaspace;

bool JoinsPrevious(Split::Behavior behavior, bool previous_is_match, bool is_match) {
  switch (behavior) {
    case Split::Behavior::kMergedWithPrevious: return is_match && !previous_is_match;
    case Split::Behavior::kMergedWithNext: return previous_is_match && !is_match;
    case Split::Behavior::kContiguous: return is_match == previous_is_match;
    default: return false;
  }
}

absl::Status ForEachPiece(const Split& split, std::string_view text, TextPattern::Visitor visit) {
  ByteRange piece;  // Held until we know whether the next range joins it.
  bool previous_is_match = false;
  const auto extend_to = [&](size_t end, bool is_match) {
    if (!JoinsPrevious(split.behavior, previous_is_match, is_match)) {
      RETURN_IF_ERROR(visit(piece));
      const bool removed = is_match && split.behavior == Split::Behavior::kRemoved;
      piece.begin = removed ? end : piece.end;
    }
    piece.end = end;
    previous_is_match = is_match;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(split.pattern.ForEachMatch(text, [&](ByteRange match) {
    if (piece.end < match.begin) RETURN_IF_ERROR(extend_to(match.begin, split.invert));
    return extend_to(match.end, !split.invert);
  }));
  if (piece.end < text.size()) RETURN_IF_ERROR(extend_to(text.size(), split.invert));
  return visit(piece);
}

std::string ApplyMetaspace(const Metaspace& metaspace, std::string_view text, bool at_start) {
  const bool prepend = metaspace.prepend == Metaspace::Prepend::kAlways ||
                       (metaspace.prepend == Metaspace::Prepend::kFirst && at_start);
  std::string result;
  if (prepend && !text.starts_with(' ') && !text.starts_with(metaspace.space))
    result = metaspace.space;
  for (const char byte : text) {
    if (byte == ' ') {
      result += metaspace.space;
    } else {
      result += byte;
    }
  }
  return result;
}

absl::Status RunSteps(std::span<const std::variant<Split, Metaspace>> steps, std::string_view text,
                      bool at_start, PreTokenizer::Visitor visit) {
  if (text.empty()) return absl::OkStatus();
  if (steps.empty()) {
    visit(text);
    return absl::OkStatus();
  }
  if (const Metaspace* metaspace = std::get_if<Metaspace>(&steps.front())) {
    return RunSteps(steps.subspan(1), ApplyMetaspace(*metaspace, text, at_start), at_start, visit);
  }
  return ForEachPiece(std::get<Split>(steps.front()), text, [&](ByteRange piece) {
    return RunSteps(steps.subspan(1), text.substr(piece.begin, piece.size()),
                    at_start && piece.begin == 0, visit);
  });
}

}  // namespace

absl::Status PreTokenizer::ForEachWord(std::string_view text, bool at_start, Visitor visit) const {
  return RunSteps(steps, text, at_start, visit);
}

}  // namespace bitsift::text
