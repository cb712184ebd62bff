// Gemma 4's per-layer inputs, made on the host one layer at a time. Kept for all the layers, those
// of the calibration text would be several times the size of its residual stream.
#pragma once

#include <span>
#include <vector>

#include "server/model/load/weight_source.h"
#include "server/quantize/methods/algebra.h"

namespace bitsift::quantizer {

// Has the original's weights, which stay in the checkpoint.
struct PerLayerEmbedding {
  // The source must outlive it.
  static absl::StatusOr<PerLayerEmbedding> View(const model::WeightSource& source,
                                                ThreadPool& pool);

  // What RecordEmbedding leaves in share `index` of Pass::per_layer_inputs.
  Matrix InputsOf(const model::ModelSpec& spec, int index, std::span<const int32_t> tokens,
                  ThreadPool& pool) const;

  QuantMatrix token_table;
  QuantMatrix table;
  QuantMatrix projection;
  std::vector<float> norm_weight;
};

}  // namespace bitsift::quantizer
