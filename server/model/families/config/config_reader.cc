#include "server/model/families/config/config_reader.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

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

template <typename T>
absl::StatusOr<std::vector<T>> GetForEachLayer(const Json& json, std::string_view key, int layers,
                                               absl::FunctionRef<T(int layer)> fallback) {
  const Json* list = key.empty() ? nullptr : FindMember(json, key);
  if (list != nullptr && !list->is_array()) return Invalid("\"%s\" must be a list", key);
  if (list != nullptr && std::ssize(*list) != layers)
    return Invalid("\"%s\" describes %d layers, but there are %d", key, list->size(), layers);
  std::vector<T> values;
  for (int layer = 0; layer < layers; ++layer) {
    if (list == nullptr) {
      values.push_back(fallback(layer));
      continue;
    }
    // As a member, so that an error names the element.
    const std::string element = absl::StrFormat("%s[%d]", key, layer);
    ASSIGN_OR_RETURN(values.emplace_back(), GetMember<T>(Json{{element, (*list)[layer]}}, element));
  }
  return values;
}

template absl::StatusOr<std::vector<int64_t>> GetForEachLayer(const Json&, std::string_view, int,
                                                              absl::FunctionRef<int64_t(int)>);
template absl::StatusOr<std::vector<double>> GetForEachLayer(const Json&, std::string_view, int,
                                                             absl::FunctionRef<double(int)>);
template absl::StatusOr<std::vector<std::string>> GetForEachLayer(
    const Json&, std::string_view, int, absl::FunctionRef<std::string(int)>);

absl::Status ExpectMembers(const Json& json, std::string_view expected) {
  ASSIGN_OR_RETURN(const Json members, ParseJsonObject(expected));
  for (const auto& [key, value] : members.items()) {
    const Json* given = FindMember(json, key);
    if (given == nullptr || *given == value) continue;
    return Unsupported("\"%s\" is %.60s, but only %s is supported in this architecture", key,
                       given->dump(), value.dump());
  }
  return absl::OkStatus();
}

absl::StatusOr<int> GetMultiple(const Json& json, const Setting<int64_t>& setting, int quantum,
                                int64_t most, std::optional<int64_t> derived) {
  ASSIGN_OR_RETURN(const int size, GetSize(json, setting, kMaxWidth, derived));
  if (size % quantum == 0 && size <= most) return size;
  return Unsupported("\"%s\" must be a multiple of %d up to %d, but is %d", setting.key, quantum,
                     most, size);
}

absl::StatusOr<const Json*> GetSection(const Json& json, std::string_view key) {
  const Json* section = FindMember(json, key);
  if (section != nullptr && section->is_object()) return section;
  return Invalid("\"%s\" must be an object", key);
}

}  // namespace bitsift::model
