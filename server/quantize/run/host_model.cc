#include "server/quantize/run/host_model.h"

#include "base/check.h"
#include "base/status.h"
#include "server/quantize/methods/rotation.h"

namespace bitsift::quantizer {

void HostModule::NoteInputStep(const std::shared_ptr<const checkpoint::BasisStep>& step) {
  for (size_t stack = 0; stack < stacks.size(); ++stack) {
    for (size_t slice = 0; slice < stacks[stack].size(); ++slice)
      changes[{stack, slice}].inputs.push_back(step);
  }
}

HostModel::HostModel(const model::WeightSource& source, const Recipe& recipe, ThreadPool& pool)
    : source_(source), pool_(pool), spec_(source.model()) {
  // Only a plain MLP can stand in for the layers after it. Failing that, a mixer can for the last.
  const bool has_plain_mlps =
      CanRotateResidual(spec_) && model::BlocksOf<model::MixtureSpec>(spec_).empty();
  spec_.head.mixer = spec_.head.tied && recipe.container == Container::kNative &&
                     recipe.stages.distill && recipe.layers.count > 0 && !has_plain_mlps;
  if (!recipe.stages.rotate) return;
  value_seed_ = recipe.seed;
  if (!CanRotateResidual(spec_)) return;
  residual_rotation_ = Rotation{RandomRotation(spec_.hidden_size, recipe.seed), recipe.seed};
  // No other program knows of a mixer.
  if (recipe.container != Container::kNative) spec_.head.tied = false;
  spec_.head.mixer = spec_.head.tied;
}

QuantFormat HostModel::StoredFormat(const model::TensorSpec& spec) const {
  if (spec.role == model::TensorRole::kMixerMatrix) return {Codec::kF16};
  const bool is_tied =
      spec.role == model::TensorRole::kVocabularyMatrix && source_.model().head.tied;
  return source_.FormatOf(is_tied ? source_.tensors().front() : spec);
}

absl::StatusOr<HostModules> HostModel::Read(const std::vector<model::ModuleSpec>& layout) const {
  HostModules modules;
  for (const model::ModuleSpec& wanted : layout) {
    HostModule& module = modules.emplace_back();
    ASSIGN_OR_RETURN(module.norm_weight, source_.ReadVectors(wanted.norm_weight, pool_));
    ASSIGN_OR_RETURN(module.norm_bias, source_.ReadVectors(wanted.norm_bias, pool_));
    ASSIGN_OR_RETURN(module.bias, source_.ReadVectors(wanted.bias, pool_));
    ASSIGN_OR_RETURN(module.output_norm, source_.ReadVectors(wanted.output_norm, pool_));
    ASSIGN_OR_RETURN(module.parameters, source_.ReadVectors(wanted.parameters, pool_));
    for (const model::StackLayout& parts : wanted.stacks) {
      ASSIGN_OR_RETURN(module.stacks.emplace_back(), source_.Read(parts, pool_));
      // Copies, so that the checkpoint's pages can go.
      for (QuantMatrix& matrix : module.stacks.back()) matrix = matrix.Rows(0, matrix.rows());
      for (const model::TensorPart& part : parts) source_.Release(part.tensor);
    }
  }
  return modules;
}

absl::StatusOr<HostModules> HostModel::ReadLayer(int layer) const {
  const model::LayerLayout layout = model::DescribeLayer(source_.model(), layer);
  ASSIGN_OR_RETURN(HostModules modules, Read(layout.modules));
  for (size_t block = 0; block < layout.blocks.size(); ++block) {
    const auto* attention = std::get_if<model::AttentionSpec>(&spec_.layers[layer].blocks[block]);
    if (value_seed_ && attention != nullptr && CanRotateValues(*attention)) {
      RotateValues({RandomRotation(attention->head_size, *value_seed_), value_seed_}, *attention,
                   layout.blocks[block], modules, pool_);
    }
    if (residual_rotation_) RotateBlock(*residual_rotation_, layout, block, modules, pool_);
  }
  return modules;
}

absl::StatusOr<HostModules> HostModel::ReadEnds() const {
  std::vector<model::ModuleSpec> layout = model::DescribeEnds(source_.model());
  layout[model::kPerLayerTable] = {};
  ASSIGN_OR_RETURN(HostModules ends, Read(layout));
  if (source_.model().head.tied && !spec_.head.tied) {
    const QuantMatrix& embedding = ends[model::kTokenTable].stacks[0][0];
    ends[model::kLmHead].stacks.emplace_back().push_back(embedding.Rows(0, embedding.rows()));
  }
  if (residual_rotation_) {
    RotateEnds(*residual_rotation_, ends, pool_);
  } else if (spec_.head.mixer) {
    AddMixer({Matrix::Identity(spec_.hidden_size, spec_.hidden_size)}, ends, pool_);
  }
  return ends;
}

absl::StatusOr<std::optional<PerLayerEmbedding>> HostModel::ViewPerLayerEmbedding() const {
  if (spec_.embedding.per_layer_size == 0) return std::nullopt;
  CHECK(!residual_rotation_);
  ASSIGN_OR_RETURN(PerLayerEmbedding embedding, PerLayerEmbedding::View(source_, pool_));
  return std::optional(std::move(embedding));
}

Matrix Normalize(const model::ModelSpec& spec, const HostModule& module, Matrix residual) {
  if (module.norm_weight.empty()) return residual;
  for (auto row : residual.rowwise()) {
    if (spec.norm.kind == NormKind::kLayer) row.array() -= row.mean();
    const float factor = 1 / std::sqrt(row.squaredNorm() / row.size() + spec.norm.epsilon);
    row.array() *= factor * AsRow(module.norm_weight).array();
    if (!module.norm_bias.empty()) row += AsRow(module.norm_bias);
  }
  return residual;
}

Window Embed(const model::ModelSpec& spec, const HostModules& ends,
             std::span<const int32_t> tokens) {
  Matrix residual = Decode(ends[model::kTokenTable].stacks[0][0], {tokens.begin(), tokens.end()});
  residual *= spec.embedding.scale;
  for (const auto& positions : ends[model::kPositionTable].stacks)
    residual += Decode(positions[0], Ascending(residual.rows()));
  if (spec.embedding.normed) residual = DivideByRms(std::move(residual), spec.norm.epsilon);
  return {std::move(residual), {tokens.begin(), tokens.end()}};
}

}  // namespace bitsift::quantizer
