// The keys and values at the start of a GGUF file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::checkpoint {

// In the order of the format's numbers.
enum class GgufValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64,
};

// The bytes in one item, or 0 for a string, an array or a number that names no type.
size_t SizeOf(GgufValueType type);

struct GgufValue {
  GgufValueType type = {};  // of each item, in an array
  bool is_array = false;
  uint64_t count = 1;
  std::string_view items;  // the raw bytes of all the items
};

// Keys and strings point into the file. T is bool, int64_t, double or std::string_view; an integer
// of any width also serves as a double or a bool.
class GgufMetadata {
 public:
  using Values = std::map<std::string_view, GgufValue>;

  // False if the key is there already.
  bool Add(std::string_view key, GgufValue value) { return values_.emplace(key, value).second; }

  const Values& values() const { return values_; }
  bool Has(std::string_view key) const { return values_.contains(key); }

  // A key that is absent gives `fallback`, or an error if there is none.
  template <typename T>
  absl::StatusOr<T> Get(std::string_view key, std::optional<T> fallback = std::nullopt) const;

  // The items of an array. A key that is absent has none.
  template <typename T>
  absl::StatusOr<std::vector<T>> GetArray(std::string_view key) const;

 private:
  Values values_;
};

}  // namespace bitsift::checkpoint
