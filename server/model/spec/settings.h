// Reading the members of config.json that a family names.
#pragma once

#include <cmath>
#include <optional>

#include "base/json.h"
#include "base/status.h"
#include "server/model/families/family.h"

namespace bitsift {

template <typename... Args>
absl::Status Unsupported(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::UnimplementedError(absl::StrFormat(format, args...));
}

template <typename T, typename Fallback = T>
absl::StatusOr<T> Get(const Json& json, const Setting<Fallback>& setting) {
  if (setting.key.empty()) return T(setting.fallback);
  return GetMember<T>(json, setting.key, T(setting.fallback));
}

// A number that is positive also as a float. With no key, it is the fallback.
inline absl::StatusOr<double> GetPositive(const Json& json, std::string_view key,
                                          std::optional<double> fallback = std::nullopt) {
  if (key.empty() && fallback) return *fallback;
  ASSIGN_OR_RETURN(const double value, GetMember<double>(json, key, fallback));
  if (!std::isnormal(static_cast<float>(value)) || value < 0) {
    return Invalid("\"%s\" must be a positive number, but is %g", key, value);
  }
  return value;
}

}  // namespace bitsift
