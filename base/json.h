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

// The same, in order. Finding a member then takes a search, so an object may have only this many.
inline constexpr size_t kMaxOrderedMembers = 1024;
absl::StatusOr<OrderedJson> ParseOrderedJsonObject(std::string_view text);

// As ParseJsonObject, from a file that errors name.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// The member `key`, or nullptr if it is absent or null, or if `object` is no object.
const Json* FindMember(const Json& object, std::string_view key);

// The member `key` as a bool, int64_t, double or std::string. One that is absent or null gives
// `fallback`, or an error if there is none.
template <typename T>
absl::StatusOr<T> GetMember(const Json& object, std::string_view key,
                            std::optional<T> fallback = std::nullopt);

}  // namespace bitsift
