#include "server/model/spec/layout.h"

#include "absl/strings/str_format.h"

namespace bitsift {
namespace {

// Describes the modules whose names start with one prefix.
class Modules {
 public:
  Modules(const ModelConfig& config, std::string prefix)
      : config_(config), prefix_(std::move(prefix)) {}

  StackLayout Matrix(std::string_view module, TensorRole role, int64_t rows,
                     int64_t columns) const {
    TensorSpec spec{Name(module, "weight"), role, rows, columns};
    if (role == TensorRole::kVocabularyMatrix) spec.padding = config_.padding_tokens;
    return {TensorPart{spec}};
  }

  VectorLayout Vector(std::string_view module, std::string_view part, int64_t size) const {
    return {{Name(module, part), TensorRole::kVector, 1, size}};
  }

  // Each expert's matrix, which is share number `share` of those that its module holds.
  StackLayout Experts(std::string_view module, int share, int shares, int64_t rows,
                      int64_t columns) const {
    const std::string_view each = config_.family->tensors.experts.each;
    const int count = config_.experts.count;
    StackLayout parts;
    for (int64_t expert = 0; expert < count; ++expert) {
      if (each.empty()) {
        const TensorSpec all{Name(module, "weight"), TensorRole::kExpertMatrix,
                             rows * shares * count, columns, count};
        parts.push_back({all, (expert * shares + share) * rows, rows});
      } else {
        const std::string own = absl::StrFormat("%s.%d.%s", each, expert, module);
        parts.push_back({{Name(own, "weight"), TensorRole::kExpertMatrix, rows, columns}});
      }
    }
    return parts;
  }

  ModuleLayout NormOf(std::string_view module, int64_t width) const {
    if (module.empty()) return {};
    ModuleLayout norm{.norm_weight = Vector(module, "weight", width)};
    norm.norm_weight[0].added = config_.family->tensors.norm_offset;
    if (config_.family->norm == NormKind::kLayer) norm.norm_bias = Vector(module, "bias", width);
    return norm;
  }

  // Module i has rows[i] outputs.
  ModuleLayout Project(std::string_view norm, const std::vector<std::string_view>& modules,
                       const std::vector<int64_t>& rows, int64_t columns, bool has_bias) const {
    ModuleLayout layout = NormOf(norm, columns);
    for (size_t i = 0; i < modules.size(); ++i) {
      layout.stacks.push_back(Matrix(modules[i], TensorRole::kLayerMatrix, rows[i], columns));
      if (has_bias) layout.bias.push_back(Vector(modules[i], "bias", rows[i])[0]);
    }
    return layout;
  }

  // One module that holds `count` matrices of `rows` outputs: `run` rows of each in turn.
  ModuleLayout Split(std::string_view norm, std::string_view module, int count, int64_t rows,
                     int64_t run, bool has_bias) const {
    const int64_t columns = config_.hidden_size;
    const TensorSpec all{Name(module, "weight"), TensorRole::kLayerMatrix, count * rows, columns};
    ModuleLayout layout = NormOf(norm, columns);
    if (has_bias) layout.bias = Vector(module, "bias", all.rows);
    for (int i = 0; i < count; ++i) {
      const TensorPart part{all, i * run, rows, run, count * run};
      layout.stacks.push_back({part});
      for (int64_t row = 0; has_bias && row < rows; ++row)
        layout.bias[0].order.push_back(part.RowOf(row));
    }
    return layout;
  }

 private:
  std::string Name(std::string_view module, std::string_view part) const {
    return absl::StrFormat("%s%s.%s", prefix_, module, part);
  }

  const ModelConfig& config_;
  std::string prefix_;
};

void DescribeExperts(const ModelConfig& config, const Modules& modules,
                     std::vector<ModuleLayout>& layer) {
  const ExpertNames& names = config.family->tensors.experts;
  const int64_t hidden = config.hidden_size;
  const int64_t size = config.experts.size;
  const int shares = names.input.size() == 1 ? 2 : 1;
  layer[slot::kRouter] = modules.NormOf(config.family->tensors.mlp_norm, hidden);
  layer[slot::kRouter].stacks = {
      modules.Matrix(names.router, TensorRole::kRouterMatrix, config.experts.count, hidden)};
  layer[slot::kMlpInput].stacks = {
      modules.Experts(names.input.front(), 0, shares, size, hidden),
      modules.Experts(names.input.back(), shares - 1, shares, size, hidden)};
  layer[slot::kMlpOutput].stacks = {modules.Experts(names.output, 0, 1, hidden, size)};
}

ModuleLayout DescribeQkv(const ModelConfig& config, const Modules& modules) {
  const TensorNames& names = config.family->tensors;
  if (names.qkv_by_head) {
    return modules.Split(names.attention_norm, names.qkv[0], 3, config.query_width(),
                         config.head_size, config.qkv_bias);
  }
  std::vector rows = {config.query_width(), config.kv_width(), config.kv_width()};
  if (names.qkv.size() == 1) rows = {config.query_width() + 2 * config.kv_width()};
  return modules.Project(names.attention_norm, names.qkv, rows, config.hidden_size,
                         config.qkv_bias);
}

void DescribeMlp(const ModelConfig& config, const Modules& modules,
                 std::vector<ModuleLayout>& layer) {
  const TensorNames& names = config.family->tensors;
  const int64_t hidden = config.hidden_size;
  const int64_t mlp = config.mlp_size;
  layer[slot::kMlpInput] =
      names.fused_gate
          ? modules.Split(names.mlp_norm, names.mlp_input[0], 2, mlp, mlp, config.mlp_bias)
          : modules.Project(names.mlp_norm, names.mlp_input, {mlp, mlp}, hidden, config.mlp_bias);
  layer[slot::kMlpOutput] = modules.Project("", {names.mlp_output}, {hidden}, mlp, config.mlp_bias);
  layer[slot::kMlpOutput].output_norm = modules.NormOf(names.mlp_output_norm, hidden).norm_weight;
}

}  // namespace

std::vector<ModuleLayout> DescribeLayer(const ModelConfig& config, int layer) {
  const TensorNames& names = config.family->tensors;
  const Modules modules(config, absl::StrFormat("%s%s.%d.", names.body, names.layers, layer));
  const int64_t hidden = config.hidden_size;
  const bool span = names.norms_span_heads;
  std::vector<ModuleLayout> layout(slot::kInLayer);
  layout[slot::kQkv] = DescribeQkv(config, modules);
  layout[slot::kQueryNorm] =
      modules.NormOf(names.query_norm, span ? config.query_width() : config.head_size);
  layout[slot::kKeyNorm] =
      modules.NormOf(names.key_norm, span ? config.kv_width() : config.head_size);
  layout[slot::kAttentionOutput] = modules.Project(
      "", {names.attention_output}, {hidden}, config.query_width(), config.attention_output_bias);
  layout[slot::kAttentionOutput].output_norm =
      modules.NormOf(names.attention_output_norm, hidden).norm_weight;
  (config.HasExperts(layer) ? DescribeExperts : DescribeMlp)(config, modules, layout);
  return layout;
}

std::vector<ModuleLayout> DescribeEnds(const ModelConfig& config) {
  const TensorNames& names = config.family->tensors;
  const Modules body(config, std::string(names.body));
  const int64_t hidden = config.hidden_size;
  std::vector<ModuleLayout> ends(slot::kAtEnds);
  ends[slot::kEmbedding].stacks = {
      body.Matrix(names.embedding, TensorRole::kVocabularyMatrix, config.vocabulary, hidden)};
  if (!names.positions.empty()) {
    ends[slot::kPositions].stacks = {
        body.Matrix(names.positions, TensorRole::kPositionMatrix, config.context, hidden)};
  }
  ends[config.head_mixer ? slot::kHeadMixer : slot::kHead] = body.NormOf(names.final_norm, hidden);
  if (config.head_mixer) {
    ModuleLayout& mixer = ends[slot::kHeadMixer];
    mixer.stacks = {body.Matrix("head_mixer", TensorRole::kMixerMatrix, hidden, hidden)};
    if (!mixer.norm_bias.empty()) mixer.bias = body.Vector("head_mixer", "bias", hidden);
  }
  if (!config.tied_head) {
    ends[slot::kHead].stacks = {
        Modules(config, "")
            .Matrix(names.head, TensorRole::kVocabularyMatrix, config.vocabulary, hidden)};
  }
  return ends;
}

}  // namespace bitsift
