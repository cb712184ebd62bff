#include "server/checkpoint/gguf/architectures/settings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

// These only bound the work here: the model's own limits are checked with its config.json.
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxFactors = 1 << 16;

}  // namespace

absl::StatusOr<GgufSettings> GgufSettings::Of(const Gguf& gguf) {
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindGgufArchitecture(gguf.metadata));
  GgufSettings settings(gguf, *architecture);
  ASSIGN_OR_RETURN(settings.stored_layers_, settings.GetSize("block_count", kMaxLayers));
  constexpr std::string_view kDrafts = "nextn_predict_layers";
  ASSIGN_OR_RETURN(const int64_t drafts, settings.Get<int64_t>(kDrafts, 0));
  if (drafts < 0 || drafts >= settings.stored_layers_) {
    return Invalid("\"%s\" must be from 0 to %d, but is %d", settings.FullKey(kDrafts),
                   settings.stored_layers_ - 1, drafts);
  }
  settings.layers_ = settings.stored_layers_ - drafts;
  return settings;
}

std::string GgufSettings::FullKey(std::string_view key) const {
  return absl::StrFormat("%s.%s", architecture_.name, key);
}

bool GgufSettings::IsList(std::string_view key) const {
  const auto found = gguf_.metadata.values().find(FullKey(key));
  return found != gguf_.metadata.values().end() && found->second.is_array;
}

template <typename T>
absl::Status GgufSettings::Copy(const GgufNameMap& keys, Json& target) {
  for (const auto& [key, member] : keys) {
    if (!Has(key)) continue;
    ASSIGN_OR_RETURN(target[member], Get<T>(key));
  }
  return absl::OkStatus();
}

template absl::Status GgufSettings::Copy<bool>(const GgufNameMap&, Json&);
template absl::Status GgufSettings::Copy<double>(const GgufNameMap&, Json&);

absl::StatusOr<std::vector<int64_t>> GgufSettings::GetEach(std::string_view key,
                                                           std::optional<int64_t> fallback) {
  if (!IsList(key)) {
    ASSIGN_OR_RETURN(const int64_t value, Get<int64_t>(key, fallback));
    return std::vector<int64_t>(layers_, value);
  }
  MarkApplied(key);
  const uint64_t count = gguf_.metadata.values().at(FullKey(key)).count;
  if (count != static_cast<uint64_t>(stored_layers_)) {
    return Invalid("\"%s\" must have %d items, but has %d", FullKey(key), stored_layers_, count);
  }
  ASSIGN_OR_RETURN(std::vector<int64_t> values, gguf_.metadata.GetArray<int64_t>(FullKey(key)));
  values.resize(layers_);
  return values;
}

absl::StatusOr<int64_t> GgufSettings::GetShared(std::string_view key,
                                                std::optional<int64_t> fallback) {
  if (!IsList(key)) return Get<int64_t>(key, fallback);
  ASSIGN_OR_RETURN(std::vector<int64_t> values, GetEach(key));
  std::erase(values, 0);
  if (values.empty()) return 0;
  if (std::ranges::count(values, values[0]) == std::ssize(values)) return values[0];
  return Refuse(key, "it differs between layers");
}

absl::StatusOr<int64_t> GgufSettings::GetSize(std::string_view key, int64_t most) {
  ASSIGN_OR_RETURN(const int64_t size, GetShared(key));
  if (size >= 1 && size <= most) return size;
  return Invalid("\"%s\" must be from 1 to %d, but is %d", FullKey(key), most, size);
}

const Gguf::Tensor* GgufSettings::FindTensor(int64_t layer, std::string_view name) const {
  const auto found = gguf_.tensors.find(absl::StrFormat("blk.%d.%s", layer, name));
  return found == gguf_.tensors.end() ? nullptr : &found->second;
}

bool GgufSettings::AnyLayerHas(std::string_view name) const {
  for (int64_t layer = 0; layer < layers_; ++layer) {
    if (FindTensor(layer, name) != nullptr) return true;
  }
  return false;
}

absl::StatusOr<std::vector<float>> GgufSettings::ReadFactors(std::string_view whole_name) const {
  const auto found = gguf_.tensors.find(whole_name);
  if (found == gguf_.tensors.end()) return std::vector<float>();
  const Gguf::Tensor& tensor = found->second;
  if (tensor.type->name != "F32" || tensor.shape.size() != 1 || tensor.shape[0] > kMaxFactors) {
    return Invalid("the tensor %s must be a short vector of F32", whole_name);
  }
  std::vector<float> factors(tensor.shape[0]);
  std::memcpy(factors.data(), tensor.data.data(), tensor.data.size());
  if (!std::ranges::all_of(factors, [](float x) { return std::isnormal(x) && x > 0; })) {
    return Invalid("the tensor %s must hold positive numbers", whole_name);
  }
  return factors;
}

absl::Status GgufSettings::Refuse(std::string_view key, std::string_view reason) const {
  return absl::UnimplementedError(
      absl::StrFormat("the setting \"%s\" is not supported: %s", FullKey(key), reason));
}

}  // namespace bitsift::checkpoint
