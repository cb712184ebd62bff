// NVIDIA's ModelOpt. With N outputs and K inputs, "weight" and "weight_scale" are:
//
//   FP8, INT8  [N][K]      one scale, or one for each row
//   INT4 AWQ   [N / 2][K]  two's complement, the even row in the low nibble; [N][groups]
//   NVFP4      [N][K / 2]  E4M3 [N][K / 16], all multiplied by weight_scale_2
//
// Any of them may have a pre_quant_scale, which multiplies the inputs.
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

void FillInt4(std::span<const std::byte> stored, int64_t first, int64_t end, QuantMatrix& matrix) {
  for (int64_t row = first; row < end; ++row) {
    const std::span<const std::byte> pairs = stored.subspan(row / 2 * matrix.columns());
    const std::span<std::byte> codes = matrix.mutable_codes(row);
    const int shift = row % 2 == 0 ? 0 : 4;
    for (int64_t i = 0; i < std::ssize(codes); ++i) {
      const int two = ElementAt<uint16_t>(pairs, i) >> shift & 0x0F0F;
      codes[i] = static_cast<std::byte>((two | two >> 4) ^ 0x88);
    }
  }
}

absl::StatusOr<PackedLayout> TakeInt4(ModuleTensors& module, int64_t scales) {
  ASSIGN_OR_RETURN(const StoredTensor codes,
                   module.Take("weight", {"U8"}, {ModuleTensors::kAny, ModuleTensors::kAny}));
  PackedLayout layout{.type = "INT4 AWQ",
                      .rows = 2 * codes.shape[0],
                      .columns = codes.shape[1],
                      .format = {Codec::kInt4},
                      .codes = std::bind_front(FillInt4, codes.data)};
  const int64_t groups = scales / layout.rows;
  if (groups == 0 || layout.columns % (2 * groups) != 0) {
    return Invalid("%d inputs do not make %d equal groups of an even size", layout.columns, groups);
  }
  RETURN_IF_ERROR(TakeScales(module, "weight_scale", {1, layout.columns / groups}, layout));
  return layout;
}

absl::StatusOr<PackedLayout> TakeNvfp4(ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeFp4Codes(module, "weight"));
  layout.type = "NVFP4";
  ASSIGN_OR_RETURN(const StoredTensor factor, module.TakeVector("weight_scale_2", kFloatTypes, 1));
  RETURN_IF_ERROR(TakeScales(module, "weight_scale", {1, 16}, layout, FloatAt(factor, 0)));
  return layout;
}

absl::StatusOr<PackedLayout> TakeBytes(ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeByteCodes(module, {"F8_E4M3", "I8"}));
  RETURN_IF_ERROR(
      TakeScales(module, "weight_scale", TensorOrChannel(module, "weight_scale", layout), layout));
  return layout;
}

// The tensors' dtypes show the algorithm, even in a model that mixes several.
absl::StatusOr<PackedLayout> TakeMatrix(ModuleTensors& module) {
  const StoredTensor* codes = module.Find("weight");
  const StoredTensor* scales = module.Find("weight_scale");
  if (codes == nullptr || scales == nullptr || codes->dtype != "U8") return TakeBytes(module);
  return scales->dtype == "F8_E4M3" ? TakeNvfp4(module) : TakeInt4(module, ElementsOf(*scales));
}

absl::StatusOr<PackedLayout> TakeModelOpt(ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeMatrix(module));
  layout.type = "ModelOpt " + layout.type;
  if (module.Find("pre_quant_scale") != nullptr) {
    ASSIGN_OR_RETURN(layout.input_scales,
                     module.TakeVector("pre_quant_scale", kFloatTypes, layout.columns));
  }
  return layout;
}

// Checks the settings of the whole model, or of one layer. Returns whether they ask for dynamic
// quantization of activations.
absl::StatusOr<bool> CheckAlgorithm(const Json& json) {
  ASSIGN_OR_RETURN(
      const std::string algorithm,
      GetChoice(json, "quant_algo",
                {"fp8", "fp8_per_channel_per_token", "w8a16", "w8a8_sq_per_channel", "w4a16_awq",
                 "nvfp4", "nvfp4_awq", "w4a16_nvfp4", "mixed_precision"}));
  RETURN_IF_ERROR(RefuseIfSet(json, "has_zero_point", "ModelOpt's zero points"));
  // The other algorithms that quantize activations have static scales, which show among the
  // tensors.
  return algorithm == "fp8_per_channel_per_token";
}

}  // namespace

absl::StatusOr<Importer> ModelOptImporter(const Json& settings) {
  ASSIGN_OR_RETURN(bool activations, CheckAlgorithm(settings));
  ASSIGN_OR_RETURN(const auto layers, GetObjects(settings, "quantized_layers"));
  for (const auto& [name, layer] : layers) {
    const absl::StatusOr<bool> own = CheckAlgorithm(*layer);
    RETURN_IF_ERROR(WithContext(own.status(), "the layer " + Quoted(name)));
    activations = activations || *own;
  }
  return Importer{.marker_tensors = {"weight_scale"},
                  .take = TakeModelOpt,
                  .quantizes_activations = activations || IsSet(settings, "kv_cache_quant_algo") ||
                                           IsSet(settings, "kv_cache_scheme")};
}

}  // namespace bitsift::checkpoint
