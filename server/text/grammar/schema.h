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

namespace bitsift::grammar {

// Bits, for sets of them.
enum JsonType : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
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

// What one object of a schema asks. A value must meet all of it.
struct Schema {
  std::string pointer;  // as a JSON pointer, for errors
  // With $ref; and const, anyOf and oneOf each get a schema of their own here. There is no cycle
  // through these and `options`.
  std::vector<const Schema*> all_of;
  std::vector<const Schema*> options;  // if any, it must meet one of them
  bool is_one_of = false;

  unsigned types = kAnyType;
  std::optional<std::vector<const OrderedJson*>> values;
  NumberRange numbers;

  CountRange length;
  std::optional<Regex> pattern;
  std::string_view format;

  CountRange item_count;
  std::vector<const Schema*> prefix_items;
  const Schema* items = nullptr;

  bool lists_properties = false;  // even if it lists none
  std::vector<std::pair<std::string_view, const Schema*>> properties;
  std::vector<std::string_view> required;
  const Schema* additional_properties = nullptr;
};

struct SchemaDocument {
  // A keyword that cannot be enforced is refused by its name and place.
  static absl::StatusOr<SchemaDocument> Parse(std::string_view text);

  std::shared_ptr<const OrderedJson> json;  // The schemas point into it.
  std::deque<Schema> schemas;               // the root first
};

}  // namespace bitsift::grammar
