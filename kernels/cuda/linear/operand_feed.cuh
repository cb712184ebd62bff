// How the operands of a step reach the registers of a warp that uses mma.sync. They always come
// through shared memory, since a load from global memory returns only after the copies of weights
// that were started before it.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear/mma_schedule.cuh"

namespace bitsift::gpu {

// A lane's operands of a tile, for each unit. In 8 bits, the first has both units.
struct LaneOperands {
  uint4 units[kTileUnits];
};

// A team copies a tile of operands into each stage, as it does weights, unless all of them are
// resident.
template <typename Tile, GemmType Type>
class OperandFeed {
 public:
  // `first_stage` is the address of the block's operands in it.
  __device__ OperandFeed(const Gemm& gemm, const MmaLaunch& launch, uint32_t first_stage,
                         Place<Tile> place = {})
      : gemm_(gemm),
        launch_(launch),
        copies_(Slot(first_stage, place, CopiedToken(place), place.lane % kTokenQuads)),
        units_{ReadSlot(first_stage, place, place.lane % 4),
               ReadSlot(first_stage, place, place.lane % 4 + 4)} {}

  __device__ bool are_resident() const { return kMayBeResident && launch_.resident_bytes > 0; }

  // For the whole block, if the operands are resident and it has not made them itself.
  __device__ void CopyAll() const {
    const uint32_t row_bytes = gemm_.tiles() * kTokenBytes;
    const uint32_t first = SharedAddress(DynamicShared()) + launch_.resident_start;
#pragma unroll 1
    for (uint32_t i = threadIdx.x * sizeof(uint4); i < row_bytes;
         i += kBlockThreads * sizeof(uint4)) {
#pragma unroll
      for (int token = 0; token < kMmaTokens; ++token) {
        CopyAsyncIf<0>(token < gemm_.tokens, first + token * launch_.resident_stride + i,
                       gemm_.operands.values + (token * row_bytes + i));
      }
    }
    CommitCopies();
    WaitForCopies<0>();
    __syncthreads();
  }

  // For the copies of a segment.
  __device__ void Seek(Place<Tile> place, const Pass& pass) {
    tokens_left_ = are_resident() ? 0 : pass.tokens - CopiedToken(place);
    source_ = Indexed(gemm_.operands.values + place.lane % kTokenQuads * sizeof(uint4),
                      pass.first_token + CopiedToken(place), gemm_.tiles() * kTokenBytes);
  }

  // Tokens past the last keep whatever the stage held, which reaches only sums that nobody reads.
  __device__ void Load(uint32_t stage, uint32_t tile) const {
    const std::byte* const first = Indexed(source_, tile, kTokenBytes);
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += Tile::kPairs * kCopyTokens) {
      CopyAsyncIf<0>(i < tokens_left_, copies_ + stage + i * kTokenBytes,
                     i == 0 ? first : Indexed(first, gemm_.tiles(), i * kTokenBytes));
    }
  }

  // Before a segment's first step. Resident operands may have a row for each pass.
  __device__ void Begin(const Segment& segment) {
    if constexpr (kMayBeResident) {
      const int row =
          gemm_.resident_rows > 1 ? PassAt(gemm_, segment.pass, Tile::kTokens).first_token : 0;
      resident_ = (row * gemm_.tiles() + segment.first_tile) * kTokenBytes;
    }
  }

  // After each step.
  __device__ void Advance() { resident_ += kTokenBytes; }

  // Of a group of kMmaTokens.
  __device__ LaneOperands Take(uint32_t stage, int group) const {
    const uint32_t offset = are_resident() ? resident_ : stage;
    const auto unit = [&](int i) {
      return AtSharedAddress<uint4>(units_[i] + offset)[group * kMmaTokens * kTokenQuads];
    };
    return {{unit(0), Type == GemmType::k16Bit ? unit(1) : uint4{}}};
  }

 private:
  static constexpr bool kMayBeResident = Tile::kTokens == kMmaTokens;
  static constexpr int kTokenBytes = TileOperandBytes(Type);
  static constexpr int kTokenQuads = kTokenBytes / sizeof(uint4);
  static constexpr int kCopyTokens = kWarpSize / kTokenQuads;

  // The first token that a thread copies, in its pass.
  __device__ static int CopiedToken(Place<Tile> place) {
    return place.pair * kCopyTokens + place.lane / kTokenQuads;
  }

  // In 16 bits, odd tokens have their two units swapped, so that a load of two tokens' units uses
  // all banks.
  __device__ uint32_t Slot(uint32_t first_stage, Place<Tile> place, unsigned token,
                           int quad) const {
    return Opaque<uint32_t>(first_stage + (place.team * launch_.held_tokens + token) * kTokenBytes +
                            (Type == GemmType::k16Bit ? quad ^ token % 2 * 4 : quad) *
                                sizeof(uint4));
  }

  // Tokens for which there is no room repeat the last.
  __device__ uint32_t ReadSlot(uint32_t first_stage, Place<Tile> place, int quad) const {
    const int token = min(place.lane / 4, launch_.held_tokens - 1);
    const uint32_t resident = SharedAddress(DynamicShared()) + launch_.resident_start +
                              token * launch_.resident_stride + quad * sizeof(uint4);
    return Opaque(are_resident() ? resident : Slot(first_stage, place, token, quad));
  }

  const Gemm& gemm_;
  const MmaLaunch& launch_;
  const uint32_t copies_;
  const uint32_t units_[kTileUnits];
  const std::byte* source_ = nullptr;
  int tokens_left_ = 0;
  uint32_t resident_ = 0;  // the offset of the step's tile
};

}  // namespace bitsift::gpu
