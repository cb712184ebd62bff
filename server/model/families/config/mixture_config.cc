#include "server/model/families/config/mixture_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

namespace bitsift::model {
namespace {

absl::Status ReadGroups(const Json& config, const ExpertKeys& keys, MixtureSpec& mixture) {
  ASSIGN_OR_RETURN(mixture.groups, GetSize(config, keys.groups, kMaxExpertGroups));
  ASSIGN_OR_RETURN(mixture.chosen_groups, GetSize(config, keys.chosen_groups, mixture.groups));
  if (mixture.chosen_groups == mixture.groups) {
    mixture.groups = mixture.chosen_groups = 1;
    return absl::OkStatus();
  }
  const int size = mixture.experts / mixture.groups;
  if (mixture.experts % mixture.groups == 0 && size >= 2 &&
      size * mixture.chosen_groups >= mixture.choices) {
    return absl::OkStatus();
  }
  return Invalid("%d experts cannot form %d equal groups of two or more, of which %d hold %d",
                 mixture.experts, mixture.groups, mixture.chosen_groups, mixture.choices);
}

absl::Status ReadSharedExpert(const Json& config, const ExpertKeys& keys, MixtureSpec& mixture) {
  ASSIGN_OR_RETURN(const int64_t own_size, GetUnlessOff(config, keys.shared_size));
  ASSIGN_OR_RETURN(const int64_t count, GetUnlessOff(config, keys.shared_count));
  const int64_t size = own_size + count * mixture.size;
  if (size > kMaxWidth)
    return Invalid("the shared expert's size must be at most %d, but is %d", kMaxWidth, size);
  if (size == 0) {
    mixture.shared.reset();
    mixture.shared_gate = false;
    return absl::OkStatus();
  }
  CHECK(mixture.shared.has_value());
  mixture.shared->size = static_cast<int>(size);
  mixture.shared->activation = mixture.activation;
  mixture.shared->gated = mixture.gated;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MixtureSpec> ReadMixture(const Json& config, const ExpertKeys& keys,
                                        MixtureSpec mixture) {
  // `transformers` takes more than one of these names in most families.
  Setting<int64_t> count = {"num_local_experts", keys.count};
  for (const char* key : {"n_routed_experts", "num_experts"}) {
    if (FindMember(config, key) != nullptr) count.key = key;
  }
  ASSIGN_OR_RETURN(mixture.experts, GetSize(config, count, kMaxExperts));
  ASSIGN_OR_RETURN(mixture.choices,
                   GetSize(config, keys.choices, std::min(mixture.experts, kMaxChosenExperts)));
  ASSIGN_OR_RETURN(mixture.size, GetSize(config, keys.size, kMaxWidth));
  ASSIGN_OR_RETURN(mixture.renormalize, Get<bool>(config, keys.renormalize));
  ASSIGN_OR_RETURN(mixture.scale, GetPositive(config, keys.scale.key, keys.scale.fallback));
  RETURN_IF_ERROR(ReadGroups(config, keys, mixture));
  RETURN_IF_ERROR(ReadSharedExpert(config, keys, mixture));
  return mixture;
}

absl::StatusOr<std::vector<bool>> ReadSparseLayers(const Json& config, const ExpertKeys& keys,
                                                   int layers) {
  ASSIGN_OR_RETURN(const int step, GetSize(config, keys.layer_step, kMaxLayers));
  ASSIGN_OR_RETURN(const int64_t first, GetUnlessOff(config, keys.first_layer));
  const Json* dense = keys.dense_layers.empty() ? nullptr : FindMember(config, keys.dense_layers);
  const auto is_number = [](const Json& layer) { return layer.is_number_integer(); };
  if (dense != nullptr &&
      !(dense->is_array() && std::all_of(dense->begin(), dense->end(), is_number))) {
    return Invalid("\"%s\" must be a list of layers' numbers", keys.dense_layers);
  }
  const auto usual_type = [&](int layer) -> std::string {
    const bool listed =
        dense != nullptr && std::find(dense->begin(), dense->end(), layer) != dense->end();
    return layer >= first && (layer + 1) % step == 0 && !listed ? "sparse" : "dense";
  };
  ASSIGN_OR_RETURN(const std::vector<std::string> types,
                   GetForEachLayer<std::string>(config, keys.layer_types, layers, usual_type));
  std::vector<bool> sparse;
  for (const std::string& type : types) {
    if (type != "sparse" && type != "dense")
      return Invalid("\"%s\" has \"%.60s\": expected dense or sparse", keys.layer_types, type);
    sparse.push_back(type == "sparse");
  }
  return sparse;
}

}  // namespace bitsift::model
