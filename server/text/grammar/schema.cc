#include "server/text/grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace bitsift::text::grammar {
namespace {

// Whether `keyword` puts no constraint on a value.
bool IsAnnotation(std::string_view keyword) {
  constexpr std::string_view kAnnotations[] = {
      "$comment",   "$defs",       "$schema",       "default",         "definitions",
      "deprecated", "description", "discriminator", "example",         "examples",
      "readOnly",   "title",       "writeOnly",     "contentEncoding", "contentMediaType"};
  return keyword.starts_with("x-") || std::ranges::count(kAnnotations, keyword) > 0;
}

absl::Status Expected(bool is_so, std::string_view what) {
  return is_so ? absl::OkStatus() : Invalid("expected %s", what);
}

absl::Status ReadTypes(const OrderedJson& names, unsigned& types) {
  static const std::map<std::string, unsigned> kTypes = {
      {"null", kNull},       {"boolean", kBoolean},
      {"integer", kInteger}, {"number", kInteger | kFraction},
      {"string", kString},   {"array", kArray},
      {"object", kObject}};
  types = 0;
  // A lone name is walked as a list of one.
  for (const OrderedJson& name : names) {
    const auto found = name.is_string() ? kTypes.find(name.get<std::string>()) : kTypes.end();
    if (found == kTypes.end()) return Invalid("%.60s is no type of JSON", name.dump());
    types |= found->second;
  }
  return Expected(types != 0 && !names.is_object(), "a type, or a list of types");
}

absl::Status ReadCount(const OrderedJson& value, int64_t& count) {
  RETURN_IF_ERROR(Expected(TypeOf(value) == kInteger && value >= 0, "a whole number from 0 up"));
  count = static_cast<int64_t>(std::min<double>(value.get<double>(), INT32_MAX));
  return absl::OkStatus();
}

absl::Status ReadBound(std::string_view keyword, const OrderedJson& value, NumberRange& range) {
  RETURN_IF_ERROR(Expected(value.is_number(), "a number"));
  const bool is_least = keyword.ends_with("inimum");
  auto bound = value.get<long double>();
  // An exclusive bound moves to the next double, since readers of JSON compare doubles.
  if (keyword.starts_with("exclusive")) {
    bound = std::nextafter(value.get<double>(), is_least ? HUGE_VAL : -HUGE_VAL);
  }
  if (is_least) {
    range.least = std::max(range.least, bound);
  } else {
    range.most = std::min(range.most, bound);
  }
  return absl::OkStatus();
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<uint8_t>(text[i]);
    if (byte == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ptr == &text[i + 2] + 1) {
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

class SchemaReader {
 public:
  explicit SchemaReader(SchemaDocument& document) : document_(document) {}

  absl::Status Read() {
    At(*document_.json, "#");
    for (; !unread_.empty(); unread_.pop_front()) {
      RETURN_IF_ERROR(ReadSchema(*unread_.front().first, *unread_.front().second));
    }
    for (const Schema& schema : document_.schemas) RETURN_IF_ERROR(Height(schema, 0).status());
    return absl::OkStatus();
  }

 private:
  static constexpr int kMaxHeight = 64;

  const Schema* At(const OrderedJson& json, std::string pointer) {
    Schema*& schema = schemas_[&json];
    if (schema == nullptr) {
      // Untruncated pointers would take memory quadratic in the schema's size.
      constexpr size_t kMaxPointerBytes = 200;
      if (pointer.size() > kMaxPointerBytes)
        pointer.replace(0, pointer.size() - kMaxPointerBytes, "...");
      schema = &document_.schemas.emplace_back(Schema{.pointer = std::move(pointer)});
      unread_.emplace_back(&json, schema);
    }
    return schema;
  }

  Schema& AddPart(Schema& whole) {
    Schema& part = document_.schemas.emplace_back(Schema{.pointer = whole.pointer});
    whole.all_of.push_back(&part);
    return part;
  }

  absl::Status ReadSchema(const OrderedJson& json, Schema& schema) {
    if (json.is_boolean()) {
      if (json == false) schema.types = 0;
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(WithContext(Expected(json.is_object(), "an object"), schema.pointer));
    for (const auto& [keyword, value] : json.get_ref<const OrderedJson::object_t&>()) {
      const bool names_root = keyword == "$id" && &json == document_.json.get();
      if (IsAnnotation(keyword) || names_root) continue;
      if (const absl::Status read = ReadKeyword(keyword, value, schema); !read.ok()) {
        return WithContext(read, absl::StrFormat("\"%.60s\" at %s", keyword, schema.pointer));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadKeyword(const std::string& keyword, const OrderedJson& value, Schema& schema) {
    const std::string pointer = absl::StrCat(schema.pointer, "/", keyword);
    if (keyword == "type") return ReadTypes(value, schema.types);
    if (keyword == "minLength") return ReadCount(value, schema.length.least);
    if (keyword == "maxLength") return ReadCount(value, schema.length.most);
    if (keyword == "minItems") return ReadCount(value, schema.item_count.least);
    if (keyword == "maxItems") return ReadCount(value, schema.item_count.most);
    if (keyword == "minimum" || keyword == "maximum" || keyword == "exclusiveMinimum" ||
        keyword == "exclusiveMaximum") {
      return ReadBound(keyword, value, schema.numbers);
    }
    if (keyword == "prefixItems") return ReadList(value, pointer, schema.prefix_items);
    if (keyword == "allOf") return ReadList(value, pointer, schema.all_of);
    if (keyword == "anyOf" || keyword == "oneOf") {
      Schema& choice = AddPart(schema);
      choice.is_one_of = keyword == "oneOf";
      return ReadList(value, pointer, choice.options);
    }
    if (keyword == "$ref" || keyword == "pattern" || keyword == "format") {
      RETURN_IF_ERROR(Expected(value.is_string(), "a string"));
      return ReadText(keyword, value.get_ref<const std::string&>(), schema);
    }
    if (keyword == "items") {
      RETURN_IF_ERROR(Expected(!value.is_array(), "one schema; a list goes in \"prefixItems\""));
      schema.items = At(value, pointer);
    } else if (keyword == "additionalProperties") {
      schema.additional_properties = At(value, pointer);
    } else if (keyword == "properties") {
      RETURN_IF_ERROR(Expected(value.is_object(), "an object"));
      schema.lists_properties = true;
      for (const auto& [name, member] : value.get_ref<const OrderedJson::object_t&>()) {
        schema.properties.emplace_back(name, At(member, absl::StrCat(pointer, "/", name)));
      }
    } else if (keyword == "required") {
      const auto is_name = [](const OrderedJson& name) { return name.is_string(); };
      RETURN_IF_ERROR(Expected(value.is_array() && std::all_of(value.begin(), value.end(), is_name),
                               "a list of names"));
      for (const auto& name : value)
        schema.required.emplace_back(name.get_ref<const std::string&>());
    } else if (keyword == "const") {
      AddPart(schema).values = std::vector{&value};
    } else if (keyword == "enum") {
      RETURN_IF_ERROR(Expected(value.is_array(), "a list"));
      schema.values.emplace();
      for (const OrderedJson& one : value) schema.values->push_back(&one);
    } else if (keyword != "uniqueItems" || value != false) {
      return Invalid("this keyword cannot be enforced");
    }
    return absl::OkStatus();
  }

  absl::Status ReadList(const OrderedJson& list, const std::string& pointer,
                        std::vector<const Schema*>& schemas) {
    RETURN_IF_ERROR(Expected(list.is_array() && !list.empty(), "a list of at least one schema"));
    for (size_t i = 0; i < list.size(); ++i) {
      schemas.push_back(At(list[i], absl::StrCat(pointer, "/", i)));
    }
    return absl::OkStatus();
  }

  absl::Status ReadText(std::string_view keyword, const std::string& text, Schema& schema) {
    if (keyword == "format") {
      schema.format = text;
    } else if (keyword == "pattern") {
      ASSIGN_OR_RETURN(schema.pattern, Regex::Parse(text, Regex::Span::kAnywhere));
    } else {
      RETURN_IF_ERROR(Expected(text == "#" || text.starts_with("#/"),
                               "a place in this schema, such as #/$defs/Name"));
      try {
        const OrderedJson::json_pointer target(PercentDecoded(text.substr(1)));
        schema.all_of.push_back(At(document_.json->at(target), text));
      } catch (const OrderedJson::exception&) {
        return Invalid("the schema has nothing at %.200s", text);
      }
    }
    return absl::OkStatus();
  }

  // The longest chain of schemas that all apply to one value. A cycle of $ref makes the chain
  // endless, and so exceeds kMaxHeight.
  absl::StatusOr<int> Height(const Schema& schema, int depth) {
    const auto known = heights_.find(&schema);
    int height = known != heights_.end() ? known->second : 0;
    if (depth + height > kMaxHeight) {
      return Invalid("\"$ref\" at %s leads back to itself, or over %d deep, within one value",
                     schema.pointer, kMaxHeight);
    }
    if (known != heights_.end()) return height;
    for (const auto* parts : {&schema.all_of, &schema.options}) {
      for (const Schema* part : *parts) {
        ASSIGN_OR_RETURN(const int below, Height(*part, depth + 1));
        height = std::max(height, below + 1);
      }
    }
    return heights_[&schema] = height;
  }

  SchemaDocument& document_;
  std::map<const OrderedJson*, Schema*> schemas_;
  std::deque<std::pair<const OrderedJson*, Schema*>> unread_;
  std::map<const Schema*, int> heights_;
};

}  // namespace

JsonType TypeOf(const OrderedJson& value) {
  if (value.is_number()) {
    return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  }
  if (value.is_structured()) return value.is_object() ? kObject : kArray;
  if (value.is_string()) return kString;
  return value.is_null() ? kNull : kBoolean;
}

absl::StatusOr<SchemaDocument> SchemaDocument::Parse(std::string_view text) {
  ASSIGN_OR_RETURN(OrderedJson json, ParseOrderedJsonObject(text));
  SchemaDocument document = {.json = std::make_shared<const OrderedJson>(std::move(json))};
  RETURN_IF_ERROR(SchemaReader(document).Read());
  return document;
}

}  // namespace bitsift::text::grammar
