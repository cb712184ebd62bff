// A JSON Schema, read and checked.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/text/grammar/number_range.h"
#include "server/text/grammar/regex.h"

namespace bitsift::text::grammar {

// Each type is a bit, so that a set of types is a mask.
enum JsonType : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,  // a number that is no integer
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};

JsonType TypeOf(const OrderedJson& value);

struct CountRange {
  int64_t least = 0;
  int64_t most = kUnbounded;

  bool operator==(const CountRange&) const = default;
};

// The constraints of one object in a JSON Schema. A value must meet all of them.
struct Schema {
  std::string pointer;  // where the object is in the document, for errors
  // Besides allOf, has the target of $ref, and a schema of its own for each of const, anyOf and
  // oneOf. There is no cycle through `all_of` and `options`.
  std::vector<const Schema*> all_of;
  std::vector<const Schema*> options;  // of anyOf or oneOf: the value must meet one, if any
  bool is_one_of = false;

  unsigned types = kAnyType;
  std::optional<std::vector<const OrderedJson*>> values;  // of enum or const
  NumberRange numbers;

  CountRange length;
  std::optional<Regex> pattern;
  std::string_view format;

  CountRange item_count;
  std::vector<const Schema*> prefix_items;
  const Schema* items = nullptr;

  bool lists_properties = false;  // has "properties", even an empty one
  std::vector<std::pair<std::string_view, const Schema*>> properties;
  std::vector<std::string_view> required;
  const Schema* additional_properties = nullptr;
};

struct SchemaDocument {
  // A keyword that cannot be enforced is refused by its name and JSON pointer.
  static absl::StatusOr<SchemaDocument> Parse(std::string_view text);

  std::shared_ptr<const OrderedJson> json;  // `schemas` points into this document.
  std::deque<Schema> schemas;               // the root first
};

}  // namespace bitsift::text::grammar
