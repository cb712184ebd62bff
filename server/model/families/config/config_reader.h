// Reading and checking the members of config.json that a family names.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/json.h"
#include "base/status.h"

namespace bitsift::model {

// Well above any published model, and low enough that no product of sizes overflows.
inline constexpr int64_t kMaxLayers = 1 << 10;
inline constexpr int64_t kMaxHeads = 1 << 10;
inline constexpr int64_t kMaxWidth = 1 << 18;
inline constexpr int64_t kMaxVocabulary = 1 << 21;
inline constexpr int64_t kMaxContext = 1 << 24;

// A member of config.json, with the value that `transformers` gives it if it is absent. One with no
// key always has that value.
template <typename T>
struct Setting {
  std::string_view key;
  T fallback = {};
};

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
absl::StatusOr<double> GetPositive(const Json& json, std::string_view key,
                                   std::optional<double> fallback = std::nullopt);

// From 1 to `most`. `derived` stands in for a fallback of 0; without either, the member must exist.
absl::StatusOr<int> GetSize(const Json& json, const Setting<int64_t>& setting, int64_t most,
                            std::optional<int64_t> derived = std::nullopt);

// For a setting that null turns off, as 0 does, although an absent one has its fallback.
absl::StatusOr<int64_t> GetUnlessOff(const Json& json, const Setting<int64_t>& setting);
absl::StatusOr<double> GetUnlessOff(const Json& json, const Setting<double>& setting);

// A list with an int64_t, a double or a std::string for each layer. If it is absent, `fallback`
// gives each layer's.
template <typename T>
absl::StatusOr<std::vector<T>> GetForEachLayer(const Json& json, std::string_view key, int layers,
                                               absl::FunctionRef<T(int layer)> fallback);

// Refuses any member that `expected`, the text of a JSON object, has with another value. For
// settings of which only one value is known to be in use, and is followed.
absl::Status ExpectMembers(const Json& json, std::string_view expected);

// A size that kernels take only in multiples of `quantum`.
absl::StatusOr<int> GetMultiple(const Json& json, const Setting<int64_t>& setting, int quantum,
                                int64_t most, std::optional<int64_t> derived = std::nullopt);

// The member that holds the text model's settings, in a model that also sees images.
absl::StatusOr<const Json*> GetSection(const Json& json, std::string_view key);

}  // namespace bitsift::model
