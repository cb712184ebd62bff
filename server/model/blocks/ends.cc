#include "server/model/blocks/ends.h"

#include <cmath>

#include "server/model/blocks/mtp.h"

namespace bitsift::model {
namespace {

void DescribePerLayerInputs(const ModelSpec& model, const ModuleBuilder& body,
                            std::span<ModuleSpec> ends) {
  const EmbeddingSpec::Names& names = model.embedding.names;
  const int size = model.embedding.per_layer_size;
  const int64_t width = int64_t{model.layer_count()} * size;
  ends[kPerLayerTable].stacks = {{TensorPart{
      body.Matrix(names.per_layer_tokens, TensorRole::kPerLayerTable, model.vocabulary, width)}}};
  ends[kPerLayerProjection] = body.Reader({}, {&names.per_layer_projection, 1}, {width}, false);
  ends[kPerLayerProjection].output_norm =
      body.Normed(ModuleRole::kInner, names.per_layer_norm, size).norm_weight;
}

// Each layer's share is its part of the table's row, plus the norm of its part of the projection.
void RecordPerLayerInputs(const EndWeights& weights, const int32_t* tokens, Pass& pass) {
  const ModelSpec& model = pass.model();
  const int size = model.embedding.per_layer_size;
  pass.Add(GatherRowsOp{.table = weights.per_layer_table,
                        .count = pass.inputs().tokens,
                        .indexes = tokens,
                        .output = pass.per_layer_inputs(),
                        .scale = std::sqrt(static_cast<float>(size)),
                        .coarse_count = pass.inputs().coarse_tokens});
  LinearOp projection = pass.LinearOf(weights.per_layer_projection, pass.residual());
  projection.output = pass.Temporary<float>(projection.output_width());
  projection.scale = 1 / std::sqrt(static_cast<float>(model.hidden_size));
  pass.Add(projection);
  pass.Add(AddNormedOp{pass.inputs().tokens * model.layer_count(), size, projection.output,
                       weights.per_layer_projection.output_norm, pass.per_layer_inputs()});
}

}  // namespace

std::vector<ModuleSpec> DescribeEnds(const ModelSpec& model) {
  const ModuleBuilder body(model, model.checkpoint.body);
  const auto stack = [&](const ModuleBuilder& builder, std::string_view name, TensorRole role,
                         int64_t rows) {
    return StackLayout{TensorPart{builder.Matrix(name, role, rows, model.hidden_size)}};
  };
  std::vector<ModuleSpec> ends(kEndModules);
  ends[kTokenTable].role = ends[kPositionTable].role = ModuleRole::kTable;
  ends[kTokenTable].stacks = {
      stack(body, model.embedding.names.tokens, TensorRole::kVocabularyMatrix, model.vocabulary)};
  if (model.embedding.learned_positions) {
    ends[kPositionTable].stacks = {
        stack(body, model.embedding.names.positions, TensorRole::kPositionMatrix, model.context)};
  }
  if (model.embedding.per_layer_size > 0) DescribePerLayerInputs(model, body, ends);
  if (model.embedding.join) ends[kJoin] = DescribeJoin(*model.embedding.join, body);

  ends[kHeadMixer].role = ends[kLmHead].role = ModuleRole::kReadsResidual;
  ModuleSpec& normed = ends[model.head.mixer ? kHeadMixer : kLmHead];
  normed = body.Normed(ModuleRole::kReadsResidual, model.head.names.norm, model.hidden_size);
  if (model.head.plain_norm) normed.norm_weight[0].added = 0;
  if (model.head.mixer) {
    ModuleSpec& mixer = ends[kHeadMixer];
    mixer.stacks = {stack(body, "head_mixer", TensorRole::kMixerMatrix, model.hidden_size)};
    if (!mixer.norm_bias.empty()) mixer.bias = {body.Bias("head_mixer", model.hidden_size)};
  }
  if (!model.head.tied) {
    const ModuleBuilder top(model, "");
    ends[kLmHead].stacks = {stack(model.is_mtp_head() ? body : top, model.head.names.output,
                                  TensorRole::kVocabularyMatrix, model.vocabulary)};
  }
  return ends;
}

EndWeights EndWeights::Of(const ModelSpec& model, std::span<const Projection> modules) {
  EndWeights ends{.embedding = modules[kTokenTable].matrices[0],
                  .per_layer_projection = modules[kPerLayerProjection],
                  .join = modules[kJoin],
                  .head_mixer = modules[kHeadMixer],
                  .head = modules[kLmHead]};
  if (model.embedding.learned_positions) ends.positions = modules[kPositionTable].matrices[0];
  if (!modules[kPerLayerTable].matrices.empty())
    ends.per_layer_table = modules[kPerLayerTable].matrices[0];
  ends.head.matrices = modules[HeadMatrixIn(model)].matrices;
  return ends;
}

void RecordEmbedding(const EndWeights& weights, const int32_t* tokens, const int32_t* positions,
                     Pass& pass) {
  const ModelSpec& model = pass.model();
  const float scale = model.embedding.scale;
  float* const sums =
      model.embedding.normed ? pass.Temporary<float>(model.hidden_size) : pass.residual();
  pass.Add(GatherRowsOp{.table = weights.embedding,
                        .count = pass.inputs().tokens,
                        .indexes = tokens,
                        .output = sums,
                        .scale = scale,
                        .coarse_count = pass.inputs().coarse_tokens});
  const auto add = [&](const Weights* table, const int32_t* indexes, float factor) {
    if (table == nullptr) return;
    pass.Add(GatherRowsOp{.table = table,
                          .count = pass.inputs().tokens,
                          .indexes = indexes,
                          .accumulate = true,
                          .output = sums,
                          .scale = factor});
  };
  add(weights.embedding_mean, pass.zeros(), scale);
  add(weights.positions, positions, 1);
  if (model.embedding.normed) {
    pass.Add(AddNormedOp{pass.inputs().tokens, model.hidden_size, sums, pass.UnweightedNorm(),
                         pass.residual(), /*accumulate=*/false});
  }
  if (weights.per_layer_table != nullptr) RecordPerLayerInputs(weights, tokens, pass);
  pass.EndBlock();
}

}  // namespace bitsift::model
