#include "server/quantize/run/per_layer_embedding.h"

#include <cmath>

#include "base/status.h"

namespace bitsift::quantizer {

absl::StatusOr<PerLayerEmbedding> PerLayerEmbedding::View(const model::WeightSource& source,
                                                          ThreadPool& pool) {
  const std::vector<model::ModuleSpec> ends = model::DescribeEnds(source.model());
  const auto view = [&](model::EndModule module) {
    return source.Import(ends[module].stacks[0][0].tensor, pool);
  };
  ASSIGN_OR_RETURN(QuantMatrix token_table, view(model::kTokenTable));
  ASSIGN_OR_RETURN(QuantMatrix table, view(model::kPerLayerTable));
  ASSIGN_OR_RETURN(QuantMatrix projection, view(model::kPerLayerProjection));
  ASSIGN_OR_RETURN(std::vector<float> norm_weight,
                   source.ReadVectors(ends[model::kPerLayerProjection].output_norm, pool));
  return PerLayerEmbedding{std::move(token_table), std::move(table), std::move(projection),
                           std::move(norm_weight)};
}

Matrix PerLayerEmbedding::InputsOf(const model::ModelSpec& spec, int index,
                                   std::span<const int32_t> tokens, ThreadPool& pool) const {
  const int64_t size = spec.embedding.per_layer_size;
  const Indexes rows(tokens.begin(), tokens.end());
  Matrix projected = MatMul(Decode(token_table, rows),
                            Decode(projection.Rows(index * size, size)).transpose(), pool);
  projected *= spec.embedding.scale / std::sqrt(static_cast<float>(spec.hidden_size));
  Matrix inputs =
      ScaleColumns(DivideByRms(std::move(projected), spec.norm.epsilon), AsRow(norm_weight));
  inputs +=
      std::sqrt(static_cast<float>(size)) * Decode(table, rows).middleCols(index * size, size);
  return inputs;
}

}  // namespace bitsift::quantizer
