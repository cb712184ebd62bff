// The first part of a load: the weights of a model and of its drafter, and one plan for the rest
// of their memory.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "server/model/load/device_weights.h"
#include "server/model/load/memory_plan.h"
#include "server/model/model.h"
#include "server/model/run/weight_reads.h"

namespace bitsift::model {

// All that a runner is made from.
struct LoadedModel {
  ModelSpec spec;
  ModelInfo info;
  WeightReads reads;
  DeviceWeights weights;
  Precisions precisions;
  RunnerPlan plan;
};

struct LoadedModels {
  LoadedModel model;
  std::optional<LoadedModel> drafter;  // a draft model, or an MTP head, which borrows from `model`
};

// A model that cannot fit, with any drafter that the options insist on, fails before a weight is
// read. What only saves time gives way with a note: first the LM head's copy, and then an MTP head.
absl::StatusOr<LoadedModels> LoadAndPlan(const std::filesystem::path& path,
                                         const ModelOptions& options, Backend& backend);

}  // namespace bitsift::model
