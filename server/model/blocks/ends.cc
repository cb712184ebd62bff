#include "server/model/blocks/ends.h"

namespace bitsift::model {

std::vector<ModuleSpec> DescribeEnds(const ModelSpec& model) {
  const ModuleBuilder body(model, std::string(model.checkpoint.body));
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

  ends[kHeadMixer].role = ends[kLmHead].role = ModuleRole::kReadsResidual;
  ends[model.head.mixer ? kHeadMixer : kLmHead] =
      body.Normed(ModuleRole::kReadsResidual, model.head.names.norm, model.hidden_size);
  if (model.head.mixer) {
    ModuleSpec& mixer = ends[kHeadMixer];
    mixer.stacks = {stack(body, "head_mixer", TensorRole::kMixerMatrix, model.hidden_size)};
    if (!mixer.norm_bias.empty()) mixer.bias = {body.Bias("head_mixer", model.hidden_size)};
  }
  if (!model.head.tied) {
    ends[kLmHead].stacks = {stack(ModuleBuilder(model, ""), model.head.names.output,
                                  TensorRole::kVocabularyMatrix, model.vocabulary)};
  }
  return ends;
}

EndWeights EndWeights::Of(const ModelSpec& model, std::span<const Projection> modules) {
  EndWeights ends{.embedding = modules[kTokenTable].matrices[0],
                  .head_mixer = modules[kHeadMixer],
                  .head = modules[kLmHead]};
  if (model.embedding.learned_positions) ends.positions = modules[kPositionTable].matrices[0];
  ends.head.matrices = modules[HeadMatrixIn(model)].matrices;
  return ends;
}

void RecordEmbedding(const EndWeights& weights, const int32_t* tokens, const int32_t* positions,
                     Pass& pass) {
  const float scale = pass.model().embedding.scale;
  pass.Add(GatherRowsOp{.table = weights.embedding,
                        .count = pass.inputs().tokens,
                        .indexes = tokens,
                        .output = pass.residual(),
                        .scale = scale,
                        .coarse_count = pass.inputs().coarse_tokens});
  const auto add = [&](const Weights* table, const int32_t* indexes, float factor) {
    if (table == nullptr) return;
    pass.Add(GatherRowsOp{.table = table,
                          .count = pass.inputs().tokens,
                          .indexes = indexes,
                          .accumulate = true,
                          .output = pass.residual(),
                          .scale = factor});
  };
  add(weights.embedding_mean, pass.zeros(), scale);
  add(weights.positions, positions, 1);
}

}  // namespace bitsift::model
