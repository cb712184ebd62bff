#include "server/text/grammar/json_text.h"

#include <functional>
#include <nlohmann/json.hpp>

#include "base/utf8.h"

namespace bitsift::text::grammar {
namespace {

// The printable ASCII characters that a JSON string need not escape.
const CharSet kPlain = {{' ', '!'}, {'#', '['}, {']', '~'}};

NodeId MatchPattern(Builder& builder, std::string_view pattern, NodeId next) {
  return MatchRegex(builder, *Regex::Parse(pattern, Regex::Span::kWholeText),
                    std::bind_front(Utf8Character, std::ref(builder)), next);
}

}  // namespace

JsonText::JsonText(Builder& builder) : builder_(builder) {
  NodeId indent = kEnd;
  for (int i = 0; i < kMaxIndent; ++i) {
    indent = builder.Either(Utf8Character(builder, {{'\t', '\t'}, {' ', ' '}}, indent), kEnd);
  }
  space_ =
      builder.Either(builder.Either(builder.Text(" ", kEnd), kEnd), builder.Text("\n", indent));

  const NodeId needless_escape =
      builder.Either(builder.Text("\\/", kEnd), HexEscape({' ', '~'}, kEnd));
  any_character_ = builder.Either(Character(CharSet::All(), kEnd), needless_escape);
  bounded_rests_ = {builder.Text("\"", kEnd)};
  any_rest_ = builder.Placeholder();
  builder.AddOption(any_rest_, bounded_rests_[0]);
  builder.AddOption(any_rest_, builder.Call(any_character_, any_rest_));
}

NodeId JsonText::Literal(const OrderedJson& value, NodeId next) {
  if (value.is_string()) return String(value.get_ref<const std::string&>(), next);
  if (!value.is_structured() || value.empty()) return builder_.Text(value.dump(), next);
  next = Space(builder_.Text(value.is_object() ? "}" : "]", next));
  for (auto member = value.rbegin(); member != value.rend(); ++member) {
    if (member != value.rbegin()) next = Comma(next);
    next = Literal(*member, next);
    if (value.is_object()) next = String(member.key(), Colon(next));
  }
  return builder_.Text(value.is_object() ? "{" : "[", Space(next));
}

NodeId JsonText::String(std::string_view text, NodeId next) {
  next = builder_.Text("\"", next);
  for (size_t end = text.size(); end > 0 && builder_.ok();) {
    const auto [code, length] = CharacterBefore(text, end);
    next = Character(CharSet::Of(code), next);
    end -= length;
  }
  return builder_.Text("\"", next);
}

NodeId JsonText::StringOfLength(int64_t least, int64_t most, NodeId next) {
  if (least > most) return kNever;
  NodeId rest = any_rest_;
  if (most != kUnbounded) {
    while (std::ssize(bounded_rests_) <= most - least) {
      if (!builder_.ok()) return kNever;
      bounded_rests_.push_back(
          builder_.Either(builder_.Call(any_character_, bounded_rests_.back()), bounded_rests_[0]));
    }
    rest = bounded_rests_[most - least];
  }
  for (int64_t i = 0; i < least && builder_.ok(); ++i) rest = builder_.Call(any_character_, rest);
  return builder_.Text("\"", builder_.Call(rest, next));
}

NodeId JsonText::StringMatching(const Regex& regex, NodeId next) {
  return builder_.Text("\"",
                       MatchRegex(builder_, regex, std::bind_front(&JsonText::Character, this),
                                  builder_.Text("\"", next)));
}

NodeId JsonText::StringOtherThan(std::span<const std::string_view> texts, NodeId next) {
  // A node in a trie of `texts`. A string that leaves the trie may go on with any characters.
  struct Prefix {
    std::map<char32_t, size_t> longer;  // Children, by index. They follow their parent.
    bool is_whole = false;
    NodeId node = kNever;
  };
  std::vector<Prefix> prefixes(1);
  for (const std::string_view text : texts) {
    if (!builder_.Spend(std::ssize(text))) return kNever;
    size_t at = 0;
    for (size_t offset = 0; offset < text.size(); offset += CharacterLength(text[offset])) {
      at = prefixes[at]
               .longer.emplace(CharacterAt(text, offset).code, prefixes.size())
               .first->second;
      if (at == prefixes.size()) prefixes.emplace_back();
    }
    prefixes[at].is_whole = true;
  }
  for (auto prefix = prefixes.rbegin(); prefix != prefixes.rend() && builder_.ok(); ++prefix) {
    std::vector<CodeRange> taken;
    NodeId options = prefix->is_whole ? kNever : bounded_rests_[0];
    for (const auto& [code, index] : prefix->longer) {
      taken.push_back({code, code});
      options = builder_.Either(options, Character(CharSet::Of(code), prefixes[index].node));
    }
    prefix->node = builder_.Either(options, Character(~CharSet(taken), any_rest_));
  }
  return builder_.Text("\"", builder_.Call(prefixes[0].node, next));
}

NodeId JsonText::AnyInteger(NodeId next) {
  return MatchPattern(builder_, R"(-?(0|[1-9]\d*))", next);
}

NodeId JsonText::AnyNumber(NodeId next) {
  return AnyInteger(MatchPattern(builder_, R"((\.\d+)?([eE][-+]?\d{1,3})?)", next));
}

NodeId JsonText::Character(const CharSet& characters, NodeId next) {
  const NodeId plain = Utf8Character(builder_, characters & kPlain, next);
  const CharSet others = characters & ~kPlain;
  return others.empty() ? plain
                        : builder_.Either(plain, builder_.Call(EscapableRule(others), next));
}

NodeId JsonText::EscapableRule(const CharSet& characters) {
  const auto [entry, is_new] = escapable_rules_.try_emplace(characters, kNever);
  NodeId& rule = entry->second;
  if (!is_new) return rule;
  const auto add = [&](NodeId option) { rule = builder_.Either(rule, option); };
  add(Utf8Character(builder_, characters & CharSet{{0x7F, CharSet::kLastCode}}, kEnd));

  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  for (size_t i = 0; i < kEscaped.size(); ++i) {
    if ((characters & CharSet::Of(kEscaped[i])).empty()) continue;
    add(builder_.Text("\\", builder_.Text(kLetters.substr(i, 1), kEnd)));
  }

  const CharSet basic = characters & CharSet{{0, 0xD7FF}, {0xE000, 0xFFFF}};
  for (const CodeRange& range : basic.ranges()) add(HexEscape(range, kEnd));
  constexpr char32_t kFirstPair = 0x10000;
  const auto surrogate = [this](int place, CodeRange digits, NodeId then) {
    const char32_t base = place == 1 ? 0xD800 : 0xDC00;
    return HexEscape({base + digits.first, base + digits.last}, then);
  };
  const CharSet pairs = characters & CharSet{{kFirstPair, CharSet::kLastCode}};
  for (const auto& [first, last] : pairs.ranges()) {
    add(Digits(builder_, {first - kFirstPair, last - kFirstPair}, 2, 10, surrogate, kEnd));
  }
  return rule;
}

NodeId JsonText::HexEscape(CodeRange units, NodeId next) {
  const auto hex_digit = [this](int /*place*/, CodeRange digits, NodeId then) {
    NodeId options = kNever;
    const auto add = [&](char32_t first, char32_t last, int offset) {
      if (first > last) return;
      options = builder_.Either(options, builder_.Byte(first + offset, last + offset, then));
    };
    add(digits.first, std::min<char32_t>(digits.last, 9), '0');
    for (const char a : {'a', 'A'}) add(std::max<char32_t>(digits.first, 10), digits.last, a - 10);
    return options;
  };
  return builder_.Text("\\u", Digits(builder_, units, 4, 4, hex_digit, next));
}

}  // namespace bitsift::text::grammar
