#include "server/quantize/export/shard.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "server/checkpoint/basis/basis.h"
#include "server/checkpoint/safetensors/writing.h"
#include "server/quantize/export/compressed_tensors.h"

namespace bitsift::quantizer {
namespace {

// The reverse of WeightSource::ReadVectors.
void AddVectors(const model::VectorLayout& specs, std::span<const float> values,
                TensorBundle& bundle) {
  for (const model::TensorSpec& spec : specs) {
    const std::span<std::byte> data =
        bundle.Add(spec.name, "F32", sizeof(float), spec.StoredShape());
    for (int64_t i = 0; i < spec.columns; ++i) {
      const float value = values[i] - spec.added;
      std::memcpy(&data[spec.order.StoredIndex(i) * sizeof(float)], &value, sizeof(float));
    }
    values = values.subspan(spec.columns);
  }
}

void AddPlain(const std::string& name, const QuantMatrix& matrix, std::vector<int64_t> shape,
              TensorBundle& bundle) {
  const CodecInfo& codec = InfoOf(matrix.format().codec);
  const std::string type = absl::AsciiStrToUpper(std::string(codec.name));
  const std::span<std::byte> data =
      bundle.Add(name, type.c_str(), codec.bits / 8, std::move(shape));
  std::memcpy(data.data(), matrix.codes(0).data(), data.size());
}

void AddNative(const std::string& module, const QuantMatrix& matrix, TensorBundle& bundle) {
  const int64_t rows = matrix.rows();
  const auto codes = bundle.Add(module + ".codes", "U8", 1, {rows, matrix.row_bytes()});
  const auto scales = bundle.Add(module + ".scales", "F16", 2, {rows, matrix.groups()});
  const auto factors = bundle.Add(module + ".row_factors", "F32", 4, {rows});
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::copy(matrix.codes(row), &codes[row * matrix.row_bytes()]);
    std::ranges::copy(matrix.scales<std::byte>(row), &scales[row * matrix.groups() * 2]);
    const float factor = matrix.row_factor(row);
    std::memcpy(&factors[row * sizeof(float)], &factor, sizeof(float));
  }
}

// Gives each of the tensor's slices a row for each input.
void AddTransposed(const model::TensorSpec& spec, const QuantMatrix& matrix, TensorBundle& bundle) {
  const int64_t slices = std::max(spec.slices, 1);
  const int64_t rows = spec.rows / slices;
  QuantMatrix stack(matrix.format(), slices * spec.columns, rows);
  for (int64_t i = 0; i < slices; ++i) {
    const QuantMatrix slice = matrix.Rows(i * rows, rows).Transposed();
    for (int64_t row = 0; row < slice.rows(); ++row)
      stack.CopyRow(i * spec.columns + row, slice, row);
  }
  std::vector<int64_t> shape = spec.StoredShape();
  std::swap(shape[shape.size() - 2], shape.back());
  AddPlain(spec.name, stack, std::move(shape), bundle);
}

// Each tensor, put together from its parts.
auto WholeTensors(const model::ModuleSpec& layout, const HostModule& module) {
  std::map<std::string, std::pair<const model::TensorSpec*, QuantMatrix>> tensors;
  for (size_t i = 0; i < layout.stacks.size(); ++i) {
    for (size_t slice = 0; slice < layout.stacks[i].size(); ++slice) {
      const model::TensorPart& part = layout.stacks[i][slice];
      const QuantMatrix& matrix = module.stacks[i][slice];
      const model::TensorSpec& spec = part.tensor;
      if (!tensors.contains(spec.name))
        tensors.try_emplace(spec.name, &spec,
                            QuantMatrix(matrix.format(), spec.rows, spec.columns));
      QuantMatrix& whole = tensors.at(spec.name).second;
      for (int64_t row = 0; row < part.rows; ++row) whole.CopyRow(part.RowOf(row), matrix, row);
    }
  }
  return tensors;
}

void AddMatrix(const ShardTarget& target, model::ModuleRole role, const model::TensorSpec& spec,
               const QuantMatrix& matrix, TensorBundle& bundle, Catalog& catalog) {
  std::vector shape = {spec.rows, spec.columns};
  if (spec.slices > 0) shape = {spec.slices, spec.rows / spec.slices, spec.columns};
  catalog.matrices[spec.name] = {FormatName(matrix.format()), shape,
                                 role != model::ModuleRole::kTable};
  const std::string module = spec.name.substr(0, spec.name.rfind('.'));
  if (IsQuantized(matrix.format().codec)) {
    (target.container == Container::kNative ? AddNative : AddCompressed)(module, matrix, bundle);
  } else if (spec.transposed) {
    AddTransposed(spec, matrix, bundle);
  } else {
    AddPlain(spec.name, matrix, shape, bundle);
  }
}

}  // namespace

std::span<std::byte> TensorBundle::Add(const std::string& name, const char* type,
                                       int64_t element_bytes, std::vector<int64_t> shape) {
  const std::span<std::byte> data = data_.emplace_back(
      std::accumulate(shape.begin(), shape.end(), element_bytes, std::multiplies()));
  tensors_[name] = {type, std::move(shape), data};
  return data;
}

int64_t StoredBytes(Container container, QuantFormat format, int64_t rows, int64_t columns) {
  return container == Container::kNative || !IsQuantized(format.codec)
             ? QuantMatrix::BytesOf(format, rows, columns)
             : CompressedBytes(format, rows, columns);
}

absl::Status WriteShard(const ShardTarget& target, const std::vector<model::ModuleSpec>& layout,
                        const HostModules& modules, Catalog& catalog) {
  TensorBundle bundle;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!AsRow(modules[i].norm_bias).allFinite()) {
      return Invalid("%s has a zero, so its bias cannot be rotated: leave out that stage",
                     layout[i].norm_weight[0].name);
    }
    AddVectors(layout[i].norm_weight, modules[i].norm_weight, bundle);
    AddVectors(layout[i].norm_bias, modules[i].norm_bias, bundle);
    AddVectors(layout[i].bias, modules[i].bias, bundle);
    AddVectors(layout[i].output_norm, modules[i].output_norm, bundle);
    AddVectors(layout[i].parameters, modules[i].parameters, bundle);
    for (const auto& [name, tensor] : WholeTensors(layout[i], modules[i]))
      AddMatrix(target, layout[i].role, *tensor.first, tensor.second, bundle, catalog);
  }
  std::map<std::string, std::string> metadata;
  if (!target.basis_record.empty()) {
    metadata[checkpoint::kBasisKey] = target.basis_record;
    catalog.basis_checksums.push_back(checkpoint::BasisRecordChecksum(target.basis_record));
  }
  RETURN_IF_ERROR(checkpoint::WriteSafetensors(target.path, bundle.tensors(), metadata));
  const std::string file = target.path.filename();
  ASSIGN_OR_RETURN(catalog.checksums[file], Sha256Of(target.path));
  for (const auto& [name, tensor] : bundle.tensors()) {
    catalog.shards[name] = file;
    catalog.bytes += std::ssize(tensor.data);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::quantizer
