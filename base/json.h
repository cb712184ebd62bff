// Reading JSON that may be malformed, without exceptions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // keeps the order of an object's members

// Parses a document whose top level is an object. Errors give the line and column.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// As ParseJsonObject, but keeps the order of members. Finding a member is then a linear search, so
// an object may have at most kMaxOrderedMembers.
inline constexpr size_t kMaxOrderedMembers = 1024;
absl::StatusOr<OrderedJson> ParseOrderedJsonObject(std::string_view text);

// As ParseJsonObject, for a file that Python may have written: a bare Infinity becomes
// {"__float__": "Infinity"}, as `transformers` 5 writes it.
absl::StatusOr<Json> ParseJsonFile(std::string_view text);

// ParseJsonFile of a file's contents. Errors name the path.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// The member `key`, or nullptr if it is absent or null, or if `object` is no object.
const Json* FindMember(const Json& object, std::string_view key);

// The member `key` as a bool, int64_t, double or std::string. An absent or null member gives
// `fallback`, or an error if there is no fallback.
template <typename T>
absl::StatusOr<T> GetMember(const Json& object, std::string_view key,
                            std::optional<T> fallback = std::nullopt);

}  // namespace bitsift
