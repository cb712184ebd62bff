// Reading the members of a request or a record that came as JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"

namespace bitsift {

// A member that is null counts as absent. One of the wrong type reads as absent too, and leaves an
// error with its path in `status`, where the first stays. So a reader checks only once, at its end.
class JsonFields {
 public:
  JsonFields(const OrderedJson& object, absl::Status& status, std::string path = "")
      : object_(&object), status_(&status), path_(std::move(path)) {}

  const OrderedJson& object() const { return *object_; }
  const OrderedJson* Find(std::string_view name) const;

  // A bool, int64_t, float or std::string.
  template <typename T>
  std::optional<T> Get(std::string_view name) const;
  std::string Required(std::string_view name) const;

  std::optional<JsonFields> Object(std::string_view name) const;
  std::vector<JsonFields> Objects(std::string_view name) const;
  // A lone string is a list of one.
  std::vector<std::string> Strings(std::string_view name) const;
  // `list` is the member, or a part of it.
  std::vector<int32_t> Ids(std::string_view name, const OrderedJson& list) const;
  // An object's text, whether it comes as an object or as a string.
  std::optional<std::string> JsonText(std::string_view name) const;

  // The error reads "<path> <complaint>".
  void Fail(std::string_view name, std::string_view complaint) const;
  void FailType(std::string_view name, std::string_view expected, const OrderedJson& value) const;

 private:
  const OrderedJson* object_;
  absl::Status* status_;
  std::string path_;  // empty, or ends with a dot
};

// Bytes that are no part of a character become U+FFFD.
std::string ToJsonText(const OrderedJson& value);

}  // namespace bitsift
