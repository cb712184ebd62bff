#include "server/text/grammar/schema_grammar.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/text/grammar/conjunction.h"

namespace bitsift::text::grammar {
namespace {

// The regular expression for a value of the keyword "format", or null if we know none.
const Regex* PatternOfFormat(std::string_view format) {
  static const std::map<std::string_view, Regex> kPatterns = [] {
    const std::string date =
        R"(((\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8]))"
        R"(|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
        R"(|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29))";
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + minute + ")";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string word = R"([\w%+-]+)";
    const std::string label = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*";
    const std::pair<std::string_view, std::string> sources[] = {
        {"date", date},
        {"time", time},
        {"date-time", date + "T" + time},
        {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
        {"uuid4", "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"},
        {"ipv4", absl::StrCat(octet, "(\\.", octet, "){3}")},
        {"email", absl::StrCat(word, "(\\.", word, ")*@(", label, "\\.)+[a-zA-Z]{2,}")}};
    std::map<std::string_view, Regex> patterns;
    for (const auto& [name, source] : sources) {
      patterns[name] = *Regex::Parse(source, Regex::Span::kWholeText);
    }
    return patterns;
  }();
  const auto found = kPatterns.find(format);
  return found == kPatterns.end() ? nullptr : &found->second;
}

// A keyword of the schema that constrains the contents of values of `type`, or null.
const char* KeywordWithin(const Schema& schema, JsonType type) {
  if (type == kString && schema.pattern) return "pattern";
  if (type == kString && !schema.format.empty()) return "format";
  if (type == kArray && !schema.prefix_items.empty()) return "prefixItems";
  if (type == kArray && schema.items != nullptr) return "items";
  if (type == kObject && !schema.properties.empty()) return "properties";
  if (type == kObject && !schema.required.empty()) return "required";
  if (type == kObject && schema.additional_properties != nullptr) return "additionalProperties";
  return nullptr;
}

// Makes one rule for each set of schemas that a value has to meet, so recursion comes to an end.
class SchemaCompiler {
 public:
  SchemaCompiler(JsonText& json, const SchemaOptions& options)
      : json_(json), builder_(json.builder()), options_(options) {}

  NodeId Compile(const Schema& root, NodeId next) {
    const Schema object = {.types = kObject};
    Conjunction schemas(builder_);
    schemas.Add(&root);
    if (options_.arguments) schemas.Add(&object);
    const NodeId start = Value(schemas, next);
    for (; !unbuilt_.empty() && builder_.ok(); unbuilt_.pop_front()) {
      builder_.AddOption(unbuilt_.front().second, Rule(unbuilt_.front().first));
    }
    return start;
  }

 private:
  NodeId Value(const Conjunction& schemas, NodeId next) {
    const auto [entry, is_new] = rules_.try_emplace(schemas.parts(), kNever);
    if (is_new) unbuilt_.emplace_back(schemas, entry->second = builder_.Placeholder());
    return builder_.Call(entry->second, next);
  }

  NodeId Refuse(const Schema& schema, std::string_view keyword, std::string_view cause) {
    return builder_.Fail(Invalid("\"%s\" at %s: %s", keyword, schema.pointer, cause));
  }

  NodeId Rule(const Conjunction& schemas) {
    if (const Schema* choice = schemas.FindChoice()) return Options(schemas, *choice);
    if (const auto values = schemas.Values()) return Literals(schemas, *values);
    const unsigned types = schemas.Types();
    NodeId rule = kNever;
    const auto add = [&](NodeId option) { rule = builder_.Either(rule, option); };
    if ((types & kNull) != 0) add(builder_.Text("null", kEnd));
    if ((types & kBoolean) != 0) {
      for (const char* word : {"true", "false"}) add(builder_.Text(word, kEnd));
    }
    if ((types & kInteger) != 0) add(Number(schemas.Numbers(), (types & kFraction) != 0));
    if ((types & kString) != 0) add(String(schemas));
    if ((types & kArray) != 0) add(Array(schemas));
    if ((types & kObject) != 0) add(Object(schemas));
    return rule;
  }

  NodeId Options(const Conjunction& schemas, const Schema& choice) {
    std::vector<Conjunction> earlier;
    NodeId rule = kNever;
    for (const Schema* option : choice.options) {
      const Conjunction chosen = schemas.Choose(choice, option);
      const auto is_apart = [&](const Conjunction& other) {
        return builder_.ok() && (chosen.Excludes(other) || other.Excludes(chosen));
      };
      if (!builder_.ok() || !std::ranges::all_of(earlier, is_apart)) {
        return Refuse(choice, "oneOf",
                      "it can be enforced only if its options differ in type, in value, or in "
                      "the value of a required property; use \"anyOf\"");
      }
      if (choice.is_one_of) earlier.push_back(chosen);
      rule = builder_.Either(rule, Value(chosen, kEnd));
    }
    return rule;
  }

  NodeId Literals(const Conjunction& schemas, const std::vector<const OrderedJson*>& values) {
    NodeId rule = kNever;
    for (const OrderedJson* value : values) {
      if (!builder_.Spend(std::ssize(schemas.parts()))) break;
      for (const Schema* part : schemas.parts()) {
        if (const char* keyword = KeywordWithin(*part, TypeOf(*value))) {
          return Refuse(*part, keyword, R"(it cannot be enforced beside "enum" or "const")");
        }
      }
      rule = builder_.Either(rule, json_.Literal(*value, kEnd));
    }
    return rule;
  }

  NodeId Number(const NumberRange& range, bool fractions) {
    if (range == NumberRange()) return fractions ? json_.AnyNumber(kEnd) : json_.AnyInteger(kEnd);
    return MatchNumberIn(builder_, range, fractions ? Fractions::kAllowed : Fractions::kRefused,
                         kEnd);
  }

  NodeId String(const Conjunction& schemas) {
    const CountRange length = schemas.Tightest(&Schema::length);
    const Regex* pattern = nullptr;
    for (const Schema* part : schemas.parts()) {
      const char* keyword = KeywordWithin(*part, kString);
      if (keyword == nullptr) continue;
      const Regex* own = part->pattern ? &*part->pattern : PatternOfFormat(part->format);
      if (own == nullptr) {
        return Refuse(*part, keyword,
                      absl::StrFormat("\"%.60s\" cannot be enforced", part->format));
      }
      if (pattern != nullptr || length != CountRange() ||
          (part->pattern && !part->format.empty())) {
        return Refuse(*part, keyword,
                      "it cannot be enforced beside a length, or another pattern or format");
      }
      pattern = own;
    }
    if (pattern != nullptr) return json_.StringMatching(*pattern, kEnd);
    return json_.StringOfLength(length.least, length.most, kEnd);
  }

  NodeId Array(const Conjunction& schemas) {
    const CountRange count = schemas.Tightest(&Schema::item_count);
    if (count.least > count.most) return kNever;
    const NodeId close = builder_.Text("]", kEnd);
    const NodeId end = json_.Space(close);
    // Items are unrolled as far as they differ or are counted, and a loop takes the rest.
    int64_t spelled = count.most;
    NodeId rest = end;
    if (count.most == kUnbounded) {
      spelled = std::max<int64_t>(count.least, 1);
      for (const Schema* part : schemas.parts()) {
        spelled = std::max(spelled, std::ssize(part->prefix_items));
      }
      rest = builder_.Placeholder();
      builder_.AddOption(rest,
                         builder_.Either(json_.Comma(Value(schemas.OfItem(spelled), rest)), end));
    }
    NodeId items = kNever;
    for (int64_t index = spelled - 1; index >= 0 && builder_.ok(); --index) {
      items = Value(schemas.OfItem(index), rest);
      rest = builder_.Either(json_.Comma(items), index >= count.least ? end : kNever);
    }
    return builder_.Text("[",
                         json_.Space(builder_.Either(items, count.least == 0 ? close : kNever)));
  }

  NodeId Object(const Conjunction& schemas) {
    const std::vector<Conjunction::Property> properties = schemas.Properties();
    const NodeId close = builder_.Text("}", kEnd);
    const NodeId end = json_.Space(close);
    // The object is built backwards. `members` matches any member that may come next, and `rest`
    // all that may follow the member before it.
    NodeId rest = builder_.Placeholder();
    NodeId members = OtherMember(schemas, properties, rest);
    builder_.AddOption(rest, builder_.Either(json_.Comma(members), end));
    bool may_end = true;
    for (auto property = properties.rbegin(); property != properties.rend(); ++property) {
      const NodeId member = json_.String(
          property->name, json_.Colon(Value(schemas.OfProperty(property->name), rest)));
      members = property->required ? member : builder_.Either(member, members);
      may_end = may_end && !property->required;
      rest = builder_.Either(json_.Comma(members), may_end ? end : kNever);
    }
    return builder_.Text("{", json_.Space(builder_.Either(members, may_end ? close : kNever)));
  }

  NodeId OtherMember(const Conjunction& schemas, std::span<const Conjunction::Property> declared,
                     NodeId next) {
    const Conjunction others = schemas.OfProperty(std::nullopt);
    const bool closed = options_.arguments && others.parts().empty() &&
                        std::ranges::any_of(schemas.parts(), &Schema::lists_properties);
    if (closed || others.Types() == 0) return kNever;
    std::vector<std::string_view> names;
    for (const Conjunction::Property& property : declared) names.push_back(property.name);
    return json_.StringOtherThan(names, json_.Colon(Value(others, next)));
  }

  JsonText& json_;
  Builder& builder_;
  SchemaOptions options_;
  std::map<std::vector<const Schema*>, NodeId> rules_;
  std::deque<std::pair<Conjunction, NodeId>> unbuilt_;
};

}  // namespace

NodeId MatchSchema(JsonText& json, std::string_view schema, const SchemaOptions& options,
                   NodeId next) {
  if (!json.builder().ok()) return kNever;
  const absl::StatusOr<SchemaDocument> document = SchemaDocument::Parse(schema);
  if (!document.ok()) return json.builder().Fail(document.status());
  return SchemaCompiler(json, options).Compile(document->schemas.front(), next);
}

}  // namespace bitsift::text::grammar
