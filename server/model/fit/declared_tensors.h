// What a model's tensors would be once loaded, if they are stored as its config.json says.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/importers/declared_formats.h"
#include "server/model/load/weight_source.h"

namespace bitsift::model {

struct DeclaredTensors {
  std::vector<TensorSummary> tensors;  // one for each of the source's
  int64_t stored_bytes = 0;
  // Once loaded: of the LM head, and of the largest of the layers' matrices.
  QuantFormat head_format;
  QuantFormat layer_format;
};

// `source` gives the tensors, and the formats of those that are stored unquantized. As a load does,
// it refuses `options` that would quantize a weight twice.
absl::StatusOr<DeclaredTensors> DeclareTensors(const WeightSource& source,
                                               const checkpoint::DeclaredFormats& formats,
                                               const WeightOptions& options);

}  // namespace bitsift::model
