#include "server/checkpoint/gguf/metadata.h"

#include <array>
#include <cmath>
#include <type_traits>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

using enum GgufValueType;

template <typename T>
T Take(std::string_view& items) {
  T item{};
  items.copy(reinterpret_cast<char*>(&item), sizeof(item));
  items.remove_prefix(sizeof(item));
  return item;
}

// Removes and returns the first of `items`, or gives nothing if `type` does not convert to T.
template <typename T>
std::optional<T> TakeItem(GgufValueType type, std::string_view& items);

template <>
std::optional<int64_t> TakeItem(GgufValueType type, std::string_view& items) {
  switch (type) {
    case kBool:
    case kU8: return Take<uint8_t>(items);
    case kI8: return Take<int8_t>(items);
    case kU16: return Take<uint16_t>(items);
    case kI16: return Take<int16_t>(items);
    case kU32: return Take<uint32_t>(items);
    case kI32: return Take<int32_t>(items);
    case kU64: return std::min<uint64_t>(Take<uint64_t>(items), INT64_MAX);
    case kI64: return Take<int64_t>(items);
    default: return std::nullopt;
  }
}

template <>
std::optional<double> TakeItem(GgufValueType type, std::string_view& items) {
  if (type != kF32 && type != kF64) return TakeItem<int64_t>(type, items);
  const double number = type == kF32 ? Take<float>(items) : Take<double>(items);
  return std::isnan(number) ? std::nullopt : std::optional(number);
}

template <>
std::optional<bool> TakeItem(GgufValueType type, std::string_view& items) {
  const std::optional<int64_t> number = TakeItem<int64_t>(type, items);
  return number ? std::optional(*number != 0) : std::nullopt;
}

template <>
std::optional<std::string_view> TakeItem(GgufValueType type, std::string_view& items) {
  if (type != kString) return std::nullopt;
  const auto size = Take<uint64_t>(items);
  const std::string_view text = items.substr(0, size);
  items.remove_prefix(size);
  return text;
}

template <typename T>
constexpr const char* kKind = std::is_same_v<T, bool>      ? "bool"
                              : std::is_same_v<T, int64_t> ? "whole number"
                              : std::is_same_v<T, double>  ? "number"
                                                           : "string";

}  // namespace

size_t SizeOf(GgufValueType type) {
  constexpr std::array<size_t, 13> kSizes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return type <= kF64 ? kSizes[static_cast<size_t>(type)] : 0;
}

template <typename T>
absl::StatusOr<T> GgufMetadata::Get(std::string_view key, std::optional<T> fallback) const {
  const auto found = values_.find(key);
  if (found == values_.end()) {
    if (fallback) return *fallback;
    return Invalid("the key %s is missing", Quoted(key));
  }
  GgufValue value = found->second;
  const std::optional<T> item =
      value.is_array ? std::nullopt : TakeItem<T>(value.type, value.items);
  if (!item) return Invalid("the key %s must be one %s", Quoted(key), kKind<T>);
  return *item;
}

template <typename T>
absl::StatusOr<std::vector<T>> GgufMetadata::GetArray(std::string_view key) const {
  std::vector<T> array;
  const auto found = values_.find(key);
  if (found == values_.end()) return array;
  GgufValue value = found->second;
  array.reserve(value.count);
  while (array.size() < value.count) {
    const std::optional<T> item =
        value.is_array ? TakeItem<T>(value.type, value.items) : std::nullopt;
    if (!item) return Invalid("the key %s must be an array of %ss", Quoted(key), kKind<T>);
    array.push_back(*item);
  }
  return array;
}

using Key = std::string_view;
template absl::StatusOr<bool> GgufMetadata::Get(Key, std::optional<bool>) const;
template absl::StatusOr<std::vector<bool>> GgufMetadata::GetArray(Key) const;
template absl::StatusOr<int64_t> GgufMetadata::Get(Key, std::optional<int64_t>) const;
template absl::StatusOr<std::vector<int64_t>> GgufMetadata::GetArray(Key) const;
template absl::StatusOr<double> GgufMetadata::Get(Key, std::optional<double>) const;
template absl::StatusOr<std::vector<double>> GgufMetadata::GetArray(Key) const;
template absl::StatusOr<std::string_view> GgufMetadata::Get(Key,
                                                            std::optional<std::string_view>) const;
template absl::StatusOr<std::vector<std::string_view>> GgufMetadata::GetArray(Key) const;

}  // namespace bitsift::checkpoint
