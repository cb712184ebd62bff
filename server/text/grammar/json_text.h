// The grammar of JSON's tokens: white space, strings, numbers and literals.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "server/text/grammar/characters.h"
#include "server/text/grammar/regex.h"

namespace bitsift::text::grammar {

// As with Builder, each method returns the start of a piece that continues at `next`.
class JsonText {
 public:
  // Small models can go on with white space for ever, so indentation is bounded.
  static constexpr int kMaxIndent = 40;

  explicit JsonText(Builder& builder);

  Builder& builder() const { return builder_; }

  // Nothing, one space, or a line break and its indentation.
  NodeId Space(NodeId next) { return builder_.Call(space_, next); }
  NodeId Comma(NodeId next) { return builder_.Text(",", Space(next)); }
  NodeId Colon(NodeId next) { return builder_.Text(":", Space(next)); }

  NodeId Literal(const OrderedJson& value, NodeId next);
  NodeId String(std::string_view text, NodeId next);
  NodeId StringOfLength(int64_t least, int64_t most, NodeId next);
  NodeId StringMatching(const Regex& regex, NodeId next);
  NodeId StringOtherThan(std::span<const std::string_view> texts, NodeId next);

  NodeId AnyInteger(NodeId next);
  NodeId AnyNumber(NodeId next);

 private:
  // Printable ASCII stands for itself; all else may also be escaped.
  NodeId Character(const CharSet& characters, NodeId next);
  NodeId EscapableRule(const CharSet& characters);
  NodeId HexEscape(CodeRange units, NodeId next);

  Builder& builder_;
  std::map<CharSet, NodeId> escapable_rules_;
  NodeId space_ = kNever;
  NodeId any_character_ = kNever;
  // Rules for the rest of a string, closing quote included: `any_rest_` for any length, and
  // `bounded_rests_[i]` for at most i characters.
  NodeId any_rest_ = kNever;
  std::vector<NodeId> bounded_rests_;
};

}  // namespace bitsift::text::grammar
