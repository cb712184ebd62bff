// The sizes of a model's weights, without the weights: from the headers of its files, or from its
// config.json alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/model.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

// Of a model, or of its drafter.
struct WeightsOutline {
  ModelSpec spec;
  std::vector<TensorSummary> tensors;
  ModelInfo info;  // as far as the weights tell it
};

struct ModelOutline {
  WeightsOutline model;
  std::optional<WeightsOutline> draft;
  // If the options would load an MTP head: that head, or why it cannot be loaded.
  std::optional<absl::StatusOr<WeightsOutline>> mtp_head;
  int64_t head_copy_bytes = 0;  // as in ModelSummary
  int64_t mapped_bytes = 0;     // the address space that the files take during a load
  bool from_config = false;     // and not from the headers, so the sizes are estimates
};

// Makes the checks of names and shapes that a load would, unless a file of weights is missing. It
// then takes the weights to be stored as config.json says. Only the order's weights, draft model
// and kind of speculation matter.
absl::StatusOr<ModelOutline> OutlineModel(const ModelOrder& order);

}  // namespace bitsift::model
