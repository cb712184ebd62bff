#include "base/json_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/refusal.h"
#include "base/status.h"

namespace bitsift {
namespace {

// Clients in languages that have only floats send 16.0 for 16.
std::optional<int64_t> AsInteger(const OrderedJson& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<long double>();
  if (number != std::floor(number) || number < INT64_MIN || number > INT64_MAX) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

const OrderedJson* JsonFields::Find(std::string_view name) const {
  const auto member = object_->find(std::string(name));
  return member == object_->end() || member->is_null() ? nullptr : &*member;
}

template <typename T>
std::optional<T> JsonFields::Get(std::string_view name) const {
  const OrderedJson* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if constexpr (std::is_same_v<T, bool>) {
    if (value->is_boolean()) return value->get<bool>();
    FailType(name, "true or false", *value);
  } else if constexpr (std::is_same_v<T, int64_t>) {
    if (const std::optional<int64_t> number = AsInteger(*value)) return number;
    FailType(name, "a 64-bit integer", *value);
  } else if constexpr (std::is_same_v<T, float>) {
    if (value->is_number() && std::abs(value->get<double>()) <= std::numeric_limits<float>::max()) {
      return value->get<float>();
    }
    FailType(name, "a number", *value);
  } else {
    if (value->is_string()) return value->get<std::string>();
    FailType(name, "a string", *value);
  }
  return std::nullopt;
}

template std::optional<bool> JsonFields::Get(std::string_view) const;
template std::optional<int64_t> JsonFields::Get(std::string_view) const;
template std::optional<float> JsonFields::Get(std::string_view) const;
template std::optional<std::string> JsonFields::Get(std::string_view) const;

std::string JsonFields::Required(std::string_view name) const {
  if (Find(name) == nullptr) Fail(name, "is missing");
  return Get<std::string>(name).value_or("");
}

std::optional<JsonFields> JsonFields::Object(std::string_view name) const {
  const OrderedJson* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if (value->is_object())
    return JsonFields(*value, *status_, absl::StrFormat("%s%s.", path_, name));
  FailType(name, "an object", *value);
  return std::nullopt;
}

std::vector<JsonFields> JsonFields::Objects(std::string_view name) const {
  std::vector<JsonFields> objects;
  const OrderedJson* list = Find(name);
  if (list == nullptr) return objects;
  for (const OrderedJson& item : *list) {
    if (!list->is_array() || !item.is_object()) {
      FailType(name, "a list of objects", *list);
      return {};
    }
    objects.emplace_back(item, *status_, absl::StrFormat("%s%s[%d].", path_, name, objects.size()));
  }
  return objects;
}

std::vector<std::string> JsonFields::Strings(std::string_view name) const {
  std::vector<std::string> strings;
  const OrderedJson* list = Find(name);
  if (list == nullptr) return strings;
  for (const OrderedJson& item : *list) {
    if (list->is_object() || !item.is_string()) {
      FailType(name, "a string or a list of strings", *list);
      return {};
    }
    strings.push_back(item.get<std::string>());
  }
  return strings;
}

std::vector<int32_t> JsonFields::Ids(std::string_view name, const OrderedJson& list) const {
  std::vector<int32_t> ids;
  for (const OrderedJson& item : list) {
    const std::optional<int64_t> id = AsInteger(item);
    if (!list.is_array() || !id || !std::in_range<int32_t>(*id)) {
      FailType(name, "a list of token ids", list);
      return {};
    }
    ids.push_back(static_cast<int32_t>(*id));
  }
  return ids;
}

std::optional<std::string> JsonFields::JsonText(std::string_view name) const {
  const OrderedJson* value = Find(name);
  if (value == nullptr) return std::nullopt;
  return value->is_string() ? value->get<std::string>() : ToJsonText(*value);
}

void JsonFields::Fail(std::string_view name, std::string_view complaint) const {
  if (!status_->ok()) return;
  // The refusal's field is the outermost name, since an inner one may be a key that the client
  // chose.
  const std::string_view outermost = path_.empty() ? name : path_;
  *status_ = WithReason(Invalid("%s%.60s %s", path_, name, complaint), reason::kInvalidValue,
                        outermost.substr(0, outermost.find_first_of(".[")));
}

void JsonFields::FailType(std::string_view name, std::string_view expected,
                          const OrderedJson& value) const {
  if (status_->ok())
    Fail(name, absl::StrFormat("must be %s, but is %.60s", expected, ToJsonText(value)));
}

std::string ToJsonText(const OrderedJson& value) {
  return value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

}  // namespace bitsift
