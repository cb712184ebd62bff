// How a checkpoint says that it was quantized.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"

namespace bitsift::checkpoint {

struct QuantizationSettings {
  std::string method;  // in lower case; empty for a model that is not quantized
  std::shared_ptr<const Json> json;
};

// Gathers the settings from `config` and from the files that some tools write beside config.json.
absl::StatusOr<QuantizationSettings> ReadQuantizationSettings(const std::filesystem::path& folder,
                                                              const Json& config);

// The functions below spare the importers nlohmann/json.hpp, which is slow to compile.

absl::StatusOr<std::shared_ptr<const Json>> ParseSettings(std::string_view text);

// Whether the member is there, and neither null, false nor empty.
bool IsSet(const Json& object, std::string_view key);

// The list `key`, of int64_t or std::string. An absent one is empty.
template <typename T>
absl::StatusOr<std::vector<T>> GetList(const Json& object, std::string_view key);

// The objects in the object `key`, in the order of their names.
absl::StatusOr<std::vector<std::pair<std::string, const Json*>>> GetObjects(const Json& object,
                                                                            std::string_view key);

// The objects in the list `key`. An absent one is empty.
absl::StatusOr<std::vector<const Json*>> GetObjectList(const Json& object, std::string_view key);

// The string `key` in lower case, or "" if it is absent. Fails unless `known` has it.
absl::StatusOr<std::string> GetChoice(const Json& object, std::string_view key,
                                      std::initializer_list<std::string_view> known);

// The group size `key`, if we support it. A size that is absent or -1 is kWholeRow.
absl::StatusOr<int64_t> GetGroupSize(const Json& object, std::string_view key);

// The block size `key`, a list of rows and columns, whose columns must be a group size that we
// support. Empty if the key is absent.
absl::StatusOr<std::vector<int64_t>> GetBlockSize(const Json& object, std::string_view key);

// Fails if `key` is set, with `meaning` for what it asks for.
absl::Status RefuseIfSet(const Json& object, std::string_view key, std::string_view meaning);

}  // namespace bitsift::checkpoint
