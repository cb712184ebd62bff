#include "server/model/families/config_reader.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace bitsift::model {
namespace {

template <typename T>
absl::StatusOr<T> GetUpTo(const Json& json, const Setting<T>& setting, T most) {
  if (const auto found = json.find(setting.key); found != json.end() && found->is_null()) return 0;
  ASSIGN_OR_RETURN(const T value, Get<T>(json, setting));
  if (value < 0 || value > most) {
    return Invalid("\"%s\" must be from 0 to %g, but is %g", setting.key, most, value);
  }
  return value;
}

}  // namespace

absl::StatusOr<double> GetPositive(const Json& json, std::string_view key,
                                   std::optional<double> fallback) {
  if (key.empty() && fallback) return *fallback;
  ASSIGN_OR_RETURN(const double value, GetMember<double>(json, key, fallback));
  if (!std::isnormal(static_cast<float>(value)) || value < 0) {
    return Invalid("\"%s\" must be a positive number, but is %g", key, value);
  }
  return value;
}

absl::StatusOr<int> GetSize(const Json& json, const Setting<int64_t>& setting, int64_t most,
                            std::optional<int64_t> derived) {
  const std::optional<int64_t> fallback = setting.fallback != 0 ? setting.fallback : derived;
  if (setting.key.empty()) return *fallback;
  ASSIGN_OR_RETURN(const int64_t size, GetMember<int64_t>(json, setting.key, fallback));
  if (size < 1 || size > most) {
    return Invalid("\"%s\" must be from 1 to %d, but is %d", setting.key, most, size);
  }
  return size;
}

absl::StatusOr<int64_t> GetUnlessOff(const Json& json, const Setting<int64_t>& setting) {
  return GetUpTo<int64_t>(json, setting, INT32_MAX);
}

absl::StatusOr<double> GetUnlessOff(const Json& json, const Setting<double>& setting) {
  return GetUpTo(json, setting, 1e9);
}

absl::StatusOr<const Json*> GetSection(const Json& json, std::string_view key) {
  const Json* section = FindMember(json, key);
  if (section != nullptr && section->is_object()) return section;
  return Invalid("\"%s\" must be an object", key);
}

}  // namespace bitsift::model
