// gpt-oss's stacks of experts. With E experts, N outputs and K inputs:
//
//   blocks  U8 [E][N][K / 32][16]  E2M1 codes, the even input in the low nibble
//   scales  U8 [E][N][K / 32]      E8M0 exponents
#include "base/status.h"
#include "server/checkpoint/importers/methods.h"

namespace bitsift::checkpoint {
namespace {

constexpr int64_t kMxGroupSize = 32;

absl::StatusOr<PackedLayout> TakeMxfp4(ModuleTensors& module) {
  constexpr int64_t kAny = ModuleTensors::kAny;
  ASSIGN_OR_RETURN(const StoredTensor blocks,
                   module.Take("blocks", {"U8"}, {kAny, kAny, kAny, kMxGroupSize / 2}));
  const int64_t columns = blocks.shape[2] * kMxGroupSize;
  PackedLayout layout{.type = "MXFP4",
                      .rows = blocks.shape[0] * blocks.shape[1],
                      .columns = columns,
                      .slices = blocks.shape[0],
                      .format = {Codec::kFp4},
                      .codes = CopiedCodes(blocks.data, columns / 2)};
  RETURN_IF_ERROR(TakeScales(module, "scales", {1, kMxGroupSize}, layout));
  return layout;
}

}  // namespace

absl::StatusOr<Importer> Mxfp4Importer(const Json& /*settings*/) {
  return Importer{.stack_markers = {"blocks"}, .take_stack = TakeMxfp4};
}

}  // namespace bitsift::checkpoint
