// 8-bit floats with a scale for the tensor (AutoFP8), for each row (FBGEMM), or for each block
// (DeepSeek, transformers). The scale multiplies, even the one that is called weight_scale_inv.
#include "base/status.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

absl::StatusOr<PackedLayout> TakeFp8(const std::vector<int64_t>& block, ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeByteCodes(module, {"F8_E4M3", "F8_E5M2"}));
  const char* part = module.Find("weight_scale") != nullptr ? "weight_scale" : "weight_scale_inv";
  RETURN_IF_ERROR(TakeScales(
      module, part,
      block.empty() ? TensorOrChannel(module, part, layout) : ScaleBlock{block[0], block[1]},
      layout));
  return layout;
}

}  // namespace

absl::StatusOr<Importer> Fp8Importer(const Json& settings) {
  RETURN_IF_ERROR(GetChoice(settings, "fmt", {"e4m3", "e5m2"}).status());
  RETURN_IF_ERROR(GetChoice(settings, "expert_dtype", {"fp8"}).status());
  RETURN_IF_ERROR(RefuseIfSet(settings, "weight_scale_semantics", "GPTQModel's dividing scales"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> block, GetBlockSize(settings, "weight_block_size"));
  return Importer{.marker_tensors = {"weight_scale", "weight_scale_inv"},
                  .take = std::bind_front(TakeFp8, block),
                  .quantizes_activations = true};
}

}  // namespace bitsift::checkpoint
