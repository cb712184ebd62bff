// An importer for each "quant_method". Each function refuses the settings that we cannot run.
//
// The tensors, and not the settings' lists of names, say which modules are quantized. Tools spell
// those lists in many ways, and a module that they leave out simply has no scales.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/importers/layout.h"
#include "server/checkpoint/importers/module.h"

namespace bitsift::checkpoint {

struct Importer {
  // A module is quantized if it has a tensor with one of these names.
  std::vector<std::string_view> marker_tensors;
  std::function<absl::StatusOr<PackedLayout>(ModuleTensors&)> take;
  // Optional. The same two for stacks of experts that are bare tensors.
  std::vector<std::string_view> stack_markers;
  std::function<absl::StatusOr<PackedLayout>(ModuleTensors&)> take_stack;
  // Optional. Runs after the last `take` and before any weight is imported, to settle what only all
  // the modules together show. Returns notes for the log.
  std::function<absl::StatusOr<std::vector<std::string>>()> finish;
  bool quantizes_activations = false;  // or the KV cache, by the checkpoint's settings
};

absl::StatusOr<Importer> AwqImporter(const Json& settings);
absl::StatusOr<Importer> BitsandbytesImporter(const Json& settings);
absl::StatusOr<Importer> CompressedTensorsImporter(const Json& settings);
absl::StatusOr<Importer> Fp8Importer(const Json& settings);
absl::StatusOr<Importer> GptqImporter(const Json& settings);
absl::StatusOr<Importer> ModelOptImporter(const Json& settings);
absl::StatusOr<Importer> Mxfp4Importer(const Json& settings);

}  // namespace bitsift::checkpoint
