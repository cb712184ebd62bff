#include "base/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/files.h"
#include "base/status.h"

namespace bitsift {
namespace {

// Copying and printing a value recurse, so depth is bounded where the text comes in.
constexpr int kMaxDepth = 128;

// The library's own hook for this, a parser callback, takes quadratic time on long arrays.
bool NestsTooDeeply(const Json& value, int depth) {
  if (!value.is_structured()) return false;
  if (depth == kMaxDepth) return true;
  return std::any_of(value.begin(), value.end(),
                     [depth](const Json& child) { return NestsTooDeeply(child, depth + 1); });
}

bool HasWideObject(const Json& value) {
  if (!value.is_structured()) return false;
  return (value.is_object() && value.size() > kMaxOrderedMembers) ||
         std::any_of(value.begin(), value.end(), HasWideObject);
}

template <typename T>
std::pair<bool, const char*> HasType(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return {value.is_boolean(), "true or false"};
  } else if constexpr (std::is_same_v<T, int64_t>) {
    const bool too_large = value.is_number_unsigned() &&
                           value.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()};
    return {value.is_number_integer() && !too_large, "a 64-bit integer"};
  } else if constexpr (std::is_same_v<T, double>) {
    return {value.is_number(), "a number"};
  } else {
    return {value.is_string(), "a string"};
  }
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    return Invalid("not valid JSON: it has NUL bytes, as UTF-16 does; expected UTF-8");
  }
  Json document;
  try {
    document = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string message = error.what();
    return Invalid("not valid JSON: %.300s", message.substr(message.find("] ") + 2));
  }
  if (!document.is_object()) return Invalid("expected a JSON object, got %s", document.type_name());
  if (NestsTooDeeply(document, 0)) return Invalid("JSON nested more than %d deep", kMaxDepth);
  return document;
}

absl::StatusOr<OrderedJson> ParseOrderedJsonObject(std::string_view text) {
  {
    ASSIGN_OR_RETURN(const Json document, ParseJsonObject(text));
    if (HasWideObject(document)) {
      return Invalid("a JSON object must have at most %d members", kMaxOrderedMembers);
    }
  }
  return OrderedJson::parse(text);
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  absl::StatusOr<Json> document = ParseJsonObject(text);
  RETURN_IF_ERROR(WithContext(document.status(), path.string()));
  return document;
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

template <typename T>
absl::StatusOr<T> GetMember(const Json& object, std::string_view key, std::optional<T> fallback) {
  const Json* member = FindMember(object, key);
  if (member == nullptr) {
    if (fallback) return *std::move(fallback);
    return Invalid("\"%s\" is missing", std::string(key));
  }
  if (const auto [matches, expected] = HasType<T>(*member); !matches) {
    return Invalid("\"%s\" must be %s, got %.60s", std::string(key), expected, member->dump());
  }
  return member->get<T>();
}

template absl::StatusOr<bool> GetMember(const Json&, std::string_view, std::optional<bool>);
template absl::StatusOr<int64_t> GetMember(const Json&, std::string_view, std::optional<int64_t>);
template absl::StatusOr<double> GetMember(const Json&, std::string_view, std::optional<double>);
template absl::StatusOr<std::string> GetMember(const Json&, std::string_view,
                                               std::optional<std::string>);

}  // namespace bitsift
