#include "server/quantize/run/host_model.h"

#include "base/status.h"
#include "server/quantize/methods/rotation.h"

namespace bitsift::quantizer {

void HostModule::NoteInputStep(const std::shared_ptr<const BasisStep>& step) {
  for (size_t stack = 0; stack < stacks.size(); ++stack) {
    for (size_t slice = 0; slice < stacks[stack].size(); ++slice)
      changes[{stack, slice}].inputs.push_back(step);
  }
}

HostModel::HostModel(const WeightSource& source, const Recipe& recipe, ThreadPool& pool)
    : source_(source), pool_(pool), config_(source.config()) {
  // Only a plain MLP can stand in for the layers after it. Failing that, a mixer can for the last.
  const bool has_plain_mlps = CanRotateResidual(config_) && config_.experts.count == 0;
  config_.head_mixer = config_.tied_head && recipe.container == Container::kNative &&
                       recipe.stages.distill && recipe.layers.count > 0 && !has_plain_mlps;
  if (!recipe.stages.rotate) return;
  value_rotation_ = Rotation{RandomRotation(config_.head_size, recipe.seed), recipe.seed};
  if (!CanRotateResidual(config_)) return;
  residual_rotation_ = Rotation{RandomRotation(config_.hidden_size, recipe.seed), recipe.seed};
  // No other program knows of a mixer.
  if (recipe.container != Container::kNative) config_.tied_head = false;
  config_.head_mixer = config_.tied_head;
}

QuantFormat HostModel::StoredFormat(const TensorSpec& spec) const {
  if (spec.role == TensorRole::kMixerMatrix) return {Codec::kF16};
  const bool is_tied = spec.role == TensorRole::kVocabularyMatrix && source_.config().tied_head;
  return source_.FormatOf(is_tied ? source_.tensors().front() : spec);
}

absl::StatusOr<HostModules> HostModel::Read(const std::vector<ModuleLayout>& layout) const {
  HostModules modules;
  for (const ModuleLayout& wanted : layout) {
    HostModule& module = modules.emplace_back();
    ASSIGN_OR_RETURN(module.norm_weight, source_.ReadVectors(wanted.norm_weight, pool_));
    ASSIGN_OR_RETURN(module.norm_bias, source_.ReadVectors(wanted.norm_bias, pool_));
    ASSIGN_OR_RETURN(module.bias, source_.ReadVectors(wanted.bias, pool_));
    ASSIGN_OR_RETURN(module.output_norm, source_.ReadVectors(wanted.output_norm, pool_));
    for (const StackLayout& parts : wanted.stacks) {
      ASSIGN_OR_RETURN(module.stacks.emplace_back(), source_.Read(parts, pool_));
      // Copies, so that the checkpoint's pages can go.
      for (QuantMatrix& matrix : module.stacks.back()) matrix = matrix.Rows(0, matrix.rows());
      for (const TensorPart& part : parts) source_.Release(part.tensor);
    }
  }
  return modules;
}

absl::StatusOr<HostModules> HostModel::ReadLayer(int layer) const {
  ASSIGN_OR_RETURN(HostModules modules, Read(DescribeLayer(source_.config(), layer)));
  if (value_rotation_) RotateValues(*value_rotation_, config_, modules, pool_);
  if (residual_rotation_) RotateLayer(*residual_rotation_, modules, pool_);
  return modules;
}

absl::StatusOr<HostModules> HostModel::ReadEnds() const {
  ASSIGN_OR_RETURN(HostModules ends, Read(DescribeEnds(source_.config())));
  if (source_.config().tied_head && !config_.tied_head) {
    const QuantMatrix& embedding = ends[slot::kEmbedding].stacks[0][0];
    ends[slot::kHead].stacks.emplace_back().push_back(embedding.Rows(0, embedding.rows()));
  }
  if (residual_rotation_) {
    RotateEnds(*residual_rotation_, ends, pool_);
  } else if (config_.head_mixer) {
    AddMixer({Matrix::Identity(config_.hidden_size, config_.hidden_size)}, ends, pool_);
  }
  return ends;
}

Matrix Normalize(const ModelConfig& config, const HostModule& module, Matrix residual) {
  for (auto row : residual.rowwise()) {
    if (config.family->norm == NormKind::kLayer) row.array() -= row.mean();
    const float factor = 1 / std::sqrt(row.squaredNorm() / row.size() + config.norm_epsilon);
    row.array() *= factor * AsRow(module.norm_weight).array();
    if (!module.norm_bias.empty()) row += AsRow(module.norm_bias);
  }
  return residual;
}

Matrix Embed(const ModelConfig& config, const HostModules& ends, std::span<const int32_t> tokens) {
  Matrix residual = Decode(ends[slot::kEmbedding].stacks[0][0], {tokens.begin(), tokens.end()});
  residual *= config.embedding_multiplier;
  for (const auto& positions : ends[slot::kPositions].stacks)
    residual += Decode(positions[0], Ascending(residual.rows()));
  return residual;
}

}  // namespace bitsift::quantizer
