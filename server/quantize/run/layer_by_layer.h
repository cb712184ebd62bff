#pragma once

#include "base/progress.h"
#include "server/quantize/run/work_folder.h"

namespace bitsift::quantizer {

struct Run {
  const HostModel& model;
  const model::ModelSpec& result;  // OutputSpec's, for the plan's layers
  const Recipe& recipe;
  const eval::TokenWindows& windows;  // none, if the recipe needs no text
  Workbench& bench;
  const WorkFolder& work;
  Progress progress;
  // The record that each shard's adds to: empty if the source is in its original basis. Null if the
  // shards get no records.
  const checkpoint::TensorBases* source_bases;
};

// Writes a shard for each layer of the plan that is not yet finished, saving the state after each,
// and then one for the model's ends.
absl::Status QuantizeLayerByLayer(const Run& run, RunState& state);

}  // namespace bitsift::quantizer
