// Reading the settings of a mixture of experts.
#pragma once

#include <vector>

#include "server/model/families/config/config_reader.h"
#include "server/model/spec/block_specs.h"

namespace bitsift::model {

struct ExpertKeys {
  int64_t count = 0;  // where config.json gives none; 0 for a family that has no experts
  Setting<int64_t> choices;
  Setting<int64_t> size;
  Setting<bool> renormalize = {.fallback = true};
  Setting<double> scale = {.fallback = 1};
  Setting<int64_t> groups = {.fallback = 1};
  Setting<int64_t> chosen_groups = {.fallback = 1};
  // The shared expert has a size of its own, or that of so many others. 0 in both: there is none.
  Setting<int64_t> shared_size;
  Setting<int64_t> shared_count;

  // Which layers have experts.
  Setting<int64_t> layer_step = {.fallback = 1};  // only every so many
  std::string_view dense_layers;                  // a list of further layers that have none
  Setting<int64_t> first_layer;
  std::string_view layer_types;  // a list of "dense" or "sparse", in place of those three
};

// Fills in what the keys give. If the keys call for a shared expert, `mixture` must have its names.
absl::StatusOr<MixtureSpec> ReadMixture(const Json& config, const ExpertKeys& keys,
                                        MixtureSpec mixture);

// Whether each layer has experts.
absl::StatusOr<std::vector<bool>> ReadSparseLayers(const Json& config, const ExpertKeys& keys,
                                                   int layers);

}  // namespace bitsift::model
