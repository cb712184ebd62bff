#include "server/model/tensors.h"

#include <array>

#include "absl/strings/str_format.h"

namespace bitsift {
namespace {

// Loads the modules whose names start with one prefix.
class Modules {
 public:
  Modules(const ModelConfig& config, const TensorLoaders& load, std::string prefix)
      : config_(config), load_(load), prefix_(std::move(prefix)) {}

  const Weights* Matrix(std::string_view module, TensorRole role, int64_t rows,
                        int64_t columns) const {
    TensorSpec spec{Name(module, "weight"), role, rows, columns};
    if (role == TensorRole::kVocabularyMatrix) spec.padding = config_.padding_tokens;
    return load_.stack(std::array{TensorPart{spec}});
  }

  // Each expert's matrix, which is share number `share` of those that its module holds.
  const Weights* Experts(std::string_view module, int share, int shares, int64_t rows,
                         int64_t columns) const {
    const std::string_view each = config_.family->tensors.experts.each;
    const int count = config_.experts.count;
    std::vector<TensorPart> parts;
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
    return load_.stack(parts);
  }

  Norm NormOf(std::string_view module, int64_t width) const {
    if (module.empty()) return {};
    TensorSpec weight = Vector(module, "weight", width);
    weight.added = config_.family->tensors.norm_offset;
    Norm norm{config_.family->norm, config_.norm_epsilon, load_.vectors({&weight, 1})};
    if (norm.kind == NormKind::kLayer) {
      norm.bias = load_.vectors(std::array{Vector(module, "bias", width)});
    }
    return norm;
  }

  // Module i has rows[i] outputs.
  Projection Project(std::string_view norm, const std::vector<std::string_view>& modules,
                     const std::vector<int64_t>& rows, int64_t columns, bool has_bias) const {
    Projection projection{.norm = NormOf(norm, columns)};
    std::vector<TensorSpec> biases;
    for (size_t i = 0; i < modules.size(); ++i) {
      projection.matrices.push_back(Matrix(modules[i], TensorRole::kLayerMatrix, rows[i], columns));
      biases.push_back(Vector(modules[i], "bias", rows[i]));
    }
    if (has_bias) projection.bias = load_.vectors(biases);
    return projection;
  }

  // One module that holds `count` matrices of `rows` outputs: `run` rows of each in turn.
  Projection Split(std::string_view norm, std::string_view module, int count, int64_t rows,
                   int64_t run, bool has_bias) const {
    const int64_t columns = config_.hidden_size;
    const TensorSpec all{Name(module, "weight"), TensorRole::kLayerMatrix, count * rows, columns};
    Projection projection{.norm = NormOf(norm, columns)};
    TensorSpec bias = Vector(module, "bias", all.rows);
    for (int i = 0; i < count; ++i) {
      const TensorPart part{all, i * run, rows, run, count * run};
      projection.matrices.push_back(load_.stack({&part, 1}));
      for (int64_t row = 0; has_bias && row < rows; ++row) bias.order.push_back(part.RowOf(row));
    }
    if (has_bias) projection.bias = load_.vectors({&bias, 1});
    return projection;
  }

 private:
  std::string Name(std::string_view module, std::string_view part) const {
    return absl::StrFormat("%s%s.%s", prefix_, module, part);
  }

  TensorSpec Vector(std::string_view module, std::string_view part, int64_t size) const {
    return {Name(module, part), TensorRole::kVector, 1, size};
  }

  const ModelConfig& config_;
  const TensorLoaders& load_;
  std::string prefix_;
};

void AssembleExperts(const ModelConfig& config, const Modules& modules, LayerWeights& layer) {
  const ExpertNames& names = config.family->tensors.experts;
  const int64_t hidden = config.hidden_size;
  const int64_t size = config.experts.size;
  const int shares = names.input.size() == 1 ? 2 : 1;
  layer.router = {
      modules.NormOf(config.family->tensors.mlp_norm, hidden),
      {modules.Matrix(names.router, TensorRole::kRouterMatrix, config.experts.count, hidden)}};
  layer.experts = {.gate = modules.Experts(names.input.front(), 0, shares, size, hidden),
                   .up = modules.Experts(names.input.back(), shares - 1, shares, size, hidden),
                   .down = modules.Experts(names.output, 0, 1, hidden, size)};
}

Projection AssembleQkv(const ModelConfig& config, const Modules& modules) {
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

void AssembleMlp(const ModelConfig& config, const Modules& modules, LayerWeights& layer) {
  const TensorNames& names = config.family->tensors;
  const int64_t hidden = config.hidden_size;
  const int64_t mlp = config.mlp_size;
  layer.mlp_input =
      names.fused_gate
          ? modules.Split(names.mlp_norm, names.mlp_input[0], 2, mlp, mlp, config.mlp_bias)
          : modules.Project(names.mlp_norm, names.mlp_input, {mlp, mlp}, hidden, config.mlp_bias);
  layer.mlp_output = modules.Project("", {names.mlp_output}, {hidden}, mlp, config.mlp_bias);
  layer.mlp_output.output_norm = modules.NormOf(names.mlp_output_norm, hidden);
}

LayerWeights AssembleLayer(const ModelConfig& config, const Modules& modules, bool has_experts) {
  const TensorNames& names = config.family->tensors;
  const int64_t hidden = config.hidden_size;
  const bool span = names.norms_span_heads;
  LayerWeights layer{
      .qkv = AssembleQkv(config, modules),
      .query_norm =
          modules.NormOf(names.query_norm, span ? config.query_width() : config.head_size),
      .key_norm = modules.NormOf(names.key_norm, span ? config.kv_width() : config.head_size),
      .attention_output = modules.Project("", {names.attention_output}, {hidden},
                                          config.query_width(), config.attention_output_bias),
  };
  layer.attention_output.output_norm = modules.NormOf(names.attention_output_norm, hidden);
  (has_experts ? AssembleExperts : AssembleMlp)(config, modules, layer);
  return layer;
}

}  // namespace

ModelWeights AssembleWeights(const ModelConfig& config, const TensorLoaders& load) {
  const TensorNames& names = config.family->tensors;
  const Modules body(config, load, std::string(names.body));
  const auto vocabulary_matrix = [&](const Modules& modules, std::string_view name) {
    return modules.Matrix(name, TensorRole::kVocabularyMatrix, config.vocabulary,
                          config.hidden_size);
  };

  ModelWeights weights{.embedding = vocabulary_matrix(body, names.embedding)};
  if (!names.positions.empty()) {
    weights.positions = body.Matrix(names.positions, TensorRole::kPositionMatrix, config.context,
                                    config.hidden_size);
  }
  for (int layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = absl::StrFormat("%s%s.%d.", names.body, names.layers, layer);
    weights.layers.push_back(
        AssembleLayer(config, Modules(config, load, prefix), config.HasExperts(layer)));
  }
  weights.head.norm = body.NormOf(names.final_norm, config.hidden_size);
  weights.head.matrices = {config.tied_head
                               ? weights.embedding
                               : vocabulary_matrix(Modules(config, load, ""), names.head)};
  return weights;
}

std::vector<TensorSpec> ListTensors(const ModelConfig& config) {
  std::vector<TensorSpec> specs;
  const auto list_stack = [&](std::span<const TensorPart> parts) {
    for (const TensorPart& part : parts) {
      if (part.first_row == 0) specs.push_back(part.tensor);
    }
    return nullptr;
  };
  const auto list_vectors = [&](std::span<const TensorSpec> vectors) {
    specs.insert(specs.end(), vectors.begin(), vectors.end());
    return nullptr;
  };
  AssembleWeights(config, {list_stack, list_vectors});
  return specs;
}

}  // namespace bitsift
