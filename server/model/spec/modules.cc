#include "server/model/spec/modules.h"

#include "absl/strings/str_format.h"
#include "base/check.h"

namespace bitsift::model {

std::vector<int64_t> TensorSpec::StoredShape() const {
  if (!shape.empty()) return shape;
  if (role == TensorRole::kVector) return {columns};
  if (slices > 0) return {slices, rows / slices, columns};
  return {rows + padding, columns};
}

TensorSpec ModuleBuilder::Matrix(std::string_view name, TensorRole role, int64_t rows,
                                 int64_t columns) const {
  DCHECK(!name.empty());
  const bool by_token = role == TensorRole::kVocabularyMatrix || role == TensorRole::kPerLayerTable;
  return {.name = absl::StrFormat("%s%s.weight", prefix_, name),
          .role = role,
          .rows = rows,
          .columns = columns,
          .padding = by_token ? model_.padding_tokens : 0,
          .transposed = role == TensorRole::kLayerMatrix && model_.checkpoint.transposed};
}

TensorSpec ModuleBuilder::Vector(std::string_view whole_name, int64_t size) const {
  DCHECK(!whole_name.empty() && !whole_name.starts_with('.'));
  return {prefix_ + std::string(whole_name), TensorRole::kVector, 1, size};
}

TensorSpec ModuleBuilder::Bias(std::string_view name, int64_t size) const {
  return Vector(std::string(name) + ".bias", size);
}

ModuleSpec ModuleBuilder::Convolution(std::string_view name, ConvShape shape, bool has_bias) const {
  TensorSpec weights = Vector(std::string(name) + ".weight", int64_t{shape.taps} * shape.channels);
  weights.shape = {shape.channels, 1, shape.taps};
  weights.order = {shape.channels, shape.taps};
  ModuleSpec module{{.parameters = {std::move(weights)}}};
  if (has_bias) module.bias = {Bias(name, shape.channels)};
  return module;
}

ModuleSpec ModuleBuilder::Normed(ModuleRole role, std::string_view norm, int64_t width) const {
  ModuleSpec module{{.norm_weight = {Vector(std::string(norm) + ".weight", width)}}, role};
  module.norm_weight[0].added = model_.norm.offset;
  if (model_.norm.kind == NormKind::kLayer) module.norm_bias = {Bias(norm, width)};
  return module;
}

ModuleSpec ModuleBuilder::Reader(std::string_view norm, std::span<const std::string_view> names,
                                 const std::vector<int64_t>& rows, bool has_bias) const {
  DCHECK(names.size() == rows.size());
  ModuleSpec module{{}, ModuleRole::kReadsResidual};
  if (wiring_ != Wiring::kPostNorm && !norm.empty())
    module = Normed(module.role, norm, hidden_size());
  for (size_t i = 0; i < names.size(); ++i) {
    module.stacks.push_back(
        {TensorPart{Matrix(names[i], TensorRole::kLayerMatrix, rows[i], hidden_size())}});
    if (has_bias) module.bias.push_back(Bias(names[i], rows[i]));
  }
  return module;
}

ModuleSpec ModuleBuilder::FusedReader(std::string_view norm, std::string_view name, int count,
                                      int64_t rows, int64_t run, bool has_bias) const {
  const TensorSpec all = Matrix(name, TensorRole::kLayerMatrix, count * rows, hidden_size());
  ModuleSpec module = Reader(norm, {}, {}, false);
  for (int i = 0; i < count; ++i) module.stacks.push_back({{all, i * run, rows, run, count * run}});
  if (has_bias) module.bias.emplace_back(Bias(name, all.rows)).order = {rows / run, count, run};
  return module;
}

ModuleSpec ModuleBuilder::Writer(std::string_view name, int64_t columns, bool has_bias,
                                 std::string_view output_norm) const {
  ModuleSpec module{{}, ModuleRole::kWritesResidual};
  module.stacks = {{TensorPart{Matrix(name, TensorRole::kLayerMatrix, hidden_size(), columns)}}};
  if (has_bias) module.bias = {Bias(name, hidden_size())};
  if (wiring_ == Wiring::kSandwich || wiring_ == Wiring::kPostNorm)
    module.output_norm = Normed(module.role, output_norm, hidden_size()).norm_weight;
  return module;
}

}  // namespace bitsift::model
