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

// Typed access to the members of one object. A null member counts as absent. A member of the wrong
// type also reads as absent, and records an error with its path in `status`. Only the first error
// is kept, so a caller checks `status` once, after reading all members.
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
  // Reads `list` as token ids. `list` is the member `name` or an item of it, and errors give
  // `name`.
  std::vector<int32_t> Ids(std::string_view name, const OrderedJson& list) const;
  // The JSON text of a member that is given either as an object or as a string of JSON.
  std::optional<std::string> JsonText(std::string_view name) const;

  // The error reads "<path> <complaint>".
  void Fail(std::string_view name, std::string_view complaint) const;
  void FailType(std::string_view name, std::string_view expected, const OrderedJson& value) const;

 private:
  const OrderedJson* object_;
  absl::Status* status_;
  std::string path_;  // empty, or ends with a dot
};

// Serializes `value`. Invalid UTF-8 becomes U+FFFD.
std::string ToJsonText(const OrderedJson& value);

}  // namespace bitsift
