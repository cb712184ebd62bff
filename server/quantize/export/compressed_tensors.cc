#include "server/quantize/export/compressed_tensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "base/status.h"
#include "kernels/quant/float_formats.h"
#include "server/model/families/wrappers.h"

namespace bitsift::quantizer {
namespace {

Json GroupOf(QuantFormat format, const Json& targets) {
  const bool is_float = format.codec == Codec::kFp8;
  const bool by_row = format.group_size == kWholeRow;
  return {{"targets", targets},
          {"format", is_float ? "float-quantized" : "pack-quantized"},
          {"weights",
           {{"type", is_float ? "float" : "int"},
            {"num_bits", InfoOf(format.codec).bits},
            {"symmetric", true},
            {"dynamic", false},
            {"strategy", by_row ? "channel" : "group"},
            {"group_size", by_row ? Json() : Json(format.group_size)}}}};
}

// vLLM has no scheme for FP8 experts that leaves their inputs in 16 bits. Scales that are dynamic,
// for each token, need nothing stored.
void AddActivationsOfExperts(const std::vector<std::string>& modules, Json& group) {
  const auto is_expert = [](const std::string& name) {
    return absl::StrContains(name, ".experts.");
  };
  if (group["weights"]["type"] != "float" || std::ranges::none_of(modules, is_expert)) return;
  group["input_activations"] = {{"type", "float"},
                                {"num_bits", 8},
                                {"symmetric", true},
                                {"dynamic", true},
                                {"strategy", "token"}};
}

}  // namespace

absl::Status CheckExportable(const model::ModelSpec& spec) {
  const auto refuse = [&](const char* reason) {
    return absl::UnimplementedError(absl::StrFormat(
        "--export: a %s model cannot be exported, as %s", spec.architecture, reason));
  };
  if (spec.checkpoint.transposed) return refuse("its matrices are not Linear modules");
  if (std::ranges::count(model::Wrappers(), spec.architecture, &model::Wrapper::model_type) > 0)
    return refuse("bitsift reads only its text model");
  if (!model::BlocksOf<model::LatentAttentionSpec>(spec).empty())
    return refuse("bitsift takes its kv_b_proj apart");
  const auto is_recurrent = [](const model::BlockState& state) {
    return std::holds_alternative<model::RecurrentSize>(state.shape);
  };
  if (std::ranges::any_of(model::DescribeState(spec), is_recurrent))
    return refuse("the export covers no recurrent or convolution blocks");
  const auto lacks_values = [](const model::AttentionSpec* attention) {
    return attention->kv_layer || attention->values_from_keys;
  };
  if (spec.embedding.per_layer_size > 0 ||
      std::ranges::any_of(model::BlocksOf<model::AttentionSpec>(spec), lacks_values))
    return refuse("the export covers no per-layer embeddings, and no attention without a v_proj");
  for (const model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(spec)) {
    if (mixture->storage != model::MixtureSpec::Storage::kEach)
      return refuse("its experts are not Linear modules");
  }
  return absl::OkStatus();
}

absl::Status CheckExportable(const model::TensorSpec& spec, QuantFormat format) {
  if (!IsQuantized(format.codec)) return absl::OkStatus();
  const auto refuse = [&](const std::string& reason) {
    return Invalid("--export: %s cannot be %s: %s", spec.name, FormatName(format), reason);
  };
  if (spec.role != model::TensorRole::kLayerMatrix && spec.role != model::TensorRole::kExpertMatrix)
    return refuse("only the layers' matrices are exported quantized");
  if (format.codec != Codec::kInt4 && format.codec != Codec::kInt8 && format.codec != Codec::kFp8)
    return refuse("expected int4, int8 or fp8");
  if (format.codec == Codec::kFp8 && format.group_size != kWholeRow)
    return refuse("vLLM loads no groups of fp8: give fp8row");
  if (format.group_size != kWholeRow && spec.columns % format.group_size != 0) {
    return refuse(
        absl::StrFormat("give --quantize a group size that divides its %d inputs, or %srow",
                        spec.columns, InfoOf(format.codec).name));
  }
  return absl::OkStatus();
}

absl::Status CheckExportableExperts(const model::ModelSpec& spec, QuantFormat up,
                                    QuantFormat down) {
  if (!IsQuantized(up.codec) && !IsQuantized(down.codec)) return absl::OkStatus();
  if (up != down) {
    return Invalid("--export: vLLM needs one format for all of a layer's experts, got %s and %s",
                   FormatName(up), FormatName(down));
  }
  // Of its kernels for integer experts, only Marlin takes a scale for each row.
  constexpr int kMarlinTile = 128;
  if (up.codec != Codec::kFp8 && up.group_size == kWholeRow &&
      spec.hidden_size % kMarlinTile != 0) {
    return Invalid(
        "--export: vLLM loads %s experts only if the hidden size is a multiple of %d, but it is "
        "%d: give a group size",
        FormatName(up), kMarlinTile, spec.hidden_size);
  }
  return absl::OkStatus();
}

int64_t CompressedBytes(QuantFormat format, int64_t rows, int64_t columns) {
  const int64_t codes =
      format.codec == Codec::kFp8 ? columns : 4 * CeilDiv(columns * InfoOf(format.codec).bits, 32);
  const int64_t groups = format.group_size == kWholeRow ? 1 : columns / format.group_size;
  return rows * (codes + 2 * groups);
}

// compressed-tensors packs integers as we do, except that each row ends on a word.
void AddCompressed(const std::string& module, const QuantMatrix& matrix, TensorBundle& bundle) {
  const std::array<int64_t, 2> shape = {matrix.rows(), matrix.columns()};
  const auto [rows, columns] = shape;
  std::span<std::byte> codes;
  if (matrix.format().codec == Codec::kFp8) {
    codes = bundle.Add(module + ".weight", "F8_E4M3", 1, {rows, columns});
  } else {
    codes = bundle.Add(module + ".weight_packed", "I32", 4, {rows, CeilDiv(matrix.row_bytes(), 4)});
    std::memcpy(bundle.Add(module + ".weight_shape", "I64", 8, {2}).data(), &shape, sizeof(shape));
  }
  std::byte* scales =
      bundle.Add(module + ".weight_scale", "BF16", 2, {rows, matrix.groups()}).data();
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::copy(matrix.codes(row), &codes[row * (std::ssize(codes) / rows)]);
    for (int64_t group = 0; group < matrix.groups(); ++group, scales += sizeof(uint16_t)) {
      const uint16_t scale = FloatToBf16(matrix.Params(row, group).scale * matrix.row_factor(row));
      std::memcpy(scales, &scale, sizeof(scale));
    }
  }
}

Json CompressedSettings(const Catalog& catalog) {
  std::map<std::string, std::vector<std::string>> modules;  // by format
  Json ignored = Json::array({"lm_head"});                  // a tied one is not in the catalog
  for (const auto& [name, entry] : catalog.matrices) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (IsQuantized(ParseFormat(entry.format)->codec)) {
      modules[entry.format].push_back(module);
    } else if (entry.is_linear && module != "lm_head") {
      ignored.push_back(module);
    }
  }
  if (modules.empty()) return {};
  Json groups;
  Json layout;
  for (const auto& [format, names] : modules) {
    Json group =
        GroupOf(*ParseFormat(format), modules.size() == 1 ? Json::array({"Linear"}) : Json(names));
    AddActivationsOfExperts(names, group);
    layout =
        layout.is_null() || layout == group["format"] ? group["format"] : Json("mixed-precision");
    groups.emplace(absl::StrFormat("group_%d", groups.size()), group);
  }
  return {{"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"format", layout},
          {"config_groups", groups},
          {"ignore", ignored}};
}

}  // namespace bitsift::quantizer
