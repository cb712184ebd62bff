// Two ways in which the operands of a step reach the registers of a warp that uses mma.sync.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear/mma_schedule.cuh"

namespace bitsift::gpu {

// A lane's operands of a tile, for each unit. In 8 bits, the first has both units.
struct LaneOperands {
  uint4 units[kTileUnits];
};

// For a warp that shares its operands with no other. It loads them from global memory, or from
// shared memory if they are resident. Loading them a step `Ahead` takes eight registers.
template <bool Ahead>
class DirectOperands {
 public:
  static constexpr bool kIsStaged = false;

  __device__ DirectOperands(const Gemm& gemm, const MmaLaunch& launch, uint32_t /*first_stage*/)
      : gemm_(gemm), launch_(launch) {}

  // Tokens past the last repeat it, which reaches only sums that nobody reads.
  template <typename Tile>
  __device__ void Begin(Place<Tile> place, const Segment& segment) {
    const Pass pass = PassAt(gemm_, segment.pass, Tile::kTokens);
    const bool is_resident = gemm_.preparer == Preparer::kEveryBlock;
    const int token = pass.first_token + min(place.lane / 4, pass.tokens - 1);
    // Resident operands have a row for each pass, or one for all.
    const int row = gemm_.resident_rows == 1 ? 0 : token;
    next_ = Indexed(is_resident ? DynamicShared() + launch_.resident_start : gemm_.operands.values,
                    (row * gemm_.tiles() + segment.first_tile) * kTokenQuads + place.lane % 4,
                    sizeof(uint4));
    if (Ahead) ahead_ = Load();
  }

  // At the start of each step, of which `left` follow in the segment.
  __device__ void Fetch(int left) {
    current_ = Ahead ? ahead_ : Load();
    // The last step loads its own again, as a load under a condition costs a move for each
    // register.
    next_ = Indexed(next_, Ahead ? min(left, 1) : 1, kTokenQuads * sizeof(uint4));
    if (Ahead) ahead_ = Load();
  }

  __device__ LaneOperands Take(uint32_t /*stage*/, int /*group*/) const { return current_; }

 private:
  static constexpr int kTokenQuads = TileOperandBytes(GemmType::k16Bit) / sizeof(uint4);

  __device__ LaneOperands Load() const {
    const auto* quads = reinterpret_cast<const uint4*>(next_);
    return {{quads[0], quads[kTokenQuads / kTileUnits]}};
  }

  const Gemm& gemm_;
  const MmaLaunch& launch_;
  const std::byte* next_;
  LaneOperands current_;
  LaneOperands ahead_;
};

// For a team of warps, which copy a tile of operands into each stage, as they do weights.
template <typename Tile, GemmType Type>
class StagedOperands {
 public:
  static constexpr bool kIsStaged = true;

  // `first_stage` is the address of the block's operands in it.
  __device__ StagedOperands(const Gemm& gemm, const MmaLaunch& /*launch*/, uint32_t first_stage,
                            Place<Tile> place = {})
      : gemm_(gemm),
        copies_(Slot(first_stage, place, CopiedToken(place), place.lane % kTokenQuads)),
        units_{Slot(first_stage, place, place.lane / 4, place.lane % 4),
               Slot(first_stage, place, place.lane / 4, place.lane % 4 + 4)} {}

  __device__ void Seek(Place<Tile> place, const Pass& pass) {
    tokens_left_ = pass.tokens - CopiedToken(place);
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

  // Of a group of kMmaTokens.
  __device__ LaneOperands Take(uint32_t stage, int group) const {
    const auto unit = [&](int i) {
      return AtSharedAddress<uint4>(units_[i] + stage)[group * kMmaTokens * kTokenQuads];
    };
    return {{unit(0), Type == GemmType::k16Bit ? unit(1) : uint4{}}};
  }

 private:
  static constexpr int kTokenBytes = TileOperandBytes(Type);
  static constexpr int kTokenQuads = kTokenBytes / sizeof(uint4);
  static constexpr int kCopyTokens = kWarpSize / kTokenQuads;

  // The first token that a thread copies, in its pass.
  __device__ static int CopiedToken(Place<Tile> place) {
    return place.pair * kCopyTokens + place.lane / kTokenQuads;
  }

  // In 16 bits, odd tokens have their two units swapped, so that a load of two tokens' units uses
  // all banks.
  __device__ static uint32_t Slot(uint32_t first_stage, Place<Tile> place, unsigned token,
                                  int quad) {
    return Opaque<uint32_t>(first_stage + (place.team * Tile::kTokens + token) * kTokenBytes +
                            (Type == GemmType::k16Bit ? quad ^ token % 2 * 4 : quad) *
                                sizeof(uint4));
  }

  const Gemm& gemm_;
  const uint32_t copies_;
  const uint32_t units_[kTileUnits];
  const std::byte* source_ = nullptr;
  int tokens_left_ = 0;
};

}  // namespace bitsift::gpu
