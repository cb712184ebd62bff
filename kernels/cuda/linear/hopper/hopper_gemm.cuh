// The GEMM for middle and large batches on Hopper, which is compiled for sm_90a alone. Its blocks
// are persistent, and their warps are specialized:
//
//   two warpgroups   dequantize weights into registers, which is where wgmma may take its first
//                    operand from, and multiply. Each decodes a tile while the last is multiplied.
//   two warps        copy weights into one ring of stages, and need no earlier kernel to end.
//   one thread       copies operands into the same ring or another, already in the order of wgmma's
//                    second operand.
//
// The producers run ahead into the next output tile during an epilogue.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear/hopper/epilogue.cuh"
#include "kernels/cuda/linear/weight_reader.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kConsumerWarps = kHopperStrips;
constexpr int kWeightWarps = 2;
constexpr int kHopperThreads = 3 * kWarpgroupThreads;
constexpr int kMostSharedBytes = 227 << 10;
constexpr int kSwizzleAlignment = kSwizzleTokens * 128;

template <typename Decoder, int Tokens>
struct HopperShared {
  using Reader = WeightReader<Decoder, false>;
  using Chunk = typename HopperEpilogue<Tokens>::Chunk;
  static constexpr int kTokenBytes = TileOperandBytes(kGemmTypeOf<Decoder>);
  static constexpr int kTileBytes = Tokens * kTokenBytes;  // of operands
  // A stage of weights is a step: a TwoTiles for each strip.
  static constexpr int kStripBytes = TwoTiles<Decoder>::kBytes;
  static constexpr int kWeightBytes = kHopperStrips * kStripBytes;
  using Scratch = std::byte[kConsumerWarps][std::max(Reader::kScratchBytes, kQuadBytes)];
  static constexpr int kRoom = kMostSharedBytes - 2 * sizeof(Chunk) - sizeof(Scratch) - 512;
  // With few tokens, barriers take a good part of a step. So where there is room, a stage of
  // operands is a step too, and has the barriers of its weights. Otherwise it is a tile.
  static constexpr int kWholeSteps = kRoom / (kWeightBytes + kHopperStepTiles * kTileBytes);
  static constexpr bool kHasOneRing = kWholeSteps >= 5;
  static constexpr int kStageTiles = kHasOneRing ? kHopperStepTiles : 1;
  static constexpr int kOperandStages =
      kHasOneRing ? std::min(kWholeSteps, 12) : std::clamp((128 << 10) / kTileBytes, 4, 8);
  static constexpr int kWeightStages =
      kHasOneRing ? kOperandStages
                  : std::min((kRoom - kOperandStages * kTileBytes) / kWeightBytes, 8);
  static_assert(kWeightStages >= 2);

  __device__ auto& operand_ring() {
    if constexpr (kHasOneRing) {
      return weight_ring;
    } else {
      return own_operand_ring;
    }
  }

  std::byte operands[kOperandStages][kStageTiles][kTileBytes];
  std::byte weights[kWeightStages][kWeightBytes];
  Scratch scratch;
  Chunk chunks[2];
  RingBarriers<kOperandStages> own_operand_ring;
  RingBarriers<kWeightStages> weight_ring;
};

template <typename Shared>
__device__ void InitializeRings(Shared& shared) {
  if (!Shared::kHasOneRing && threadIdx.x < Shared::kOperandStages) {
    shared.own_operand_ring.full[threadIdx.x].Initialize(1);
    shared.own_operand_ring.empty[threadIdx.x].Initialize(kConsumerWarps);
  }
  if (threadIdx.x < Shared::kWeightStages) {
    shared.weight_ring.full[threadIdx.x].Initialize(kWeightWarps * kWarpSize +
                                                    (Shared::kHasOneRing ? 1 : 0));
    shared.weight_ring.empty[threadIdx.x].Initialize(kConsumerWarps);
  }
  __syncthreads();
}

// `warp` counts among those that copy weights.
template <typename Decoder, int Tokens>
__device__ void ProduceWeights(const Gemm& gemm, const HopperSchedule& schedule,
                               HopperShared<Decoder, Tokens>& shared, int warp) {
  using Shared = HopperShared<Decoder, Tokens>;
  constexpr int kPairs = kHopperPairs / kWeightWarps;
  constexpr int kPairBytes = 2 * Shared::kStripBytes;
  const uint32_t first = SharedAddress(shared.weights) + warp * kPairs * kPairBytes;
  WeightLoader<Decoder, false> loaders[kPairs] = {{gemm, first}, {gemm, first}};
  RingCursor<Shared::kWeightStages> cursor;
  ForEachWork<Tokens>(gemm, schedule, [&](const TileWork& work, int /*index*/) {
    const Pass pass = PassAt(gemm, work.pass, Tokens);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) loaders[i].Seek(work.first_pair + warp * kPairs + i, pass);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, cursor.Advance()) {
      cursor.AwaitEmpty(shared.weight_ring);
#pragma unroll
      for (int i = 0; i < kPairs * kHopperStepTiles; ++i) {
        const int in_step = i % kHopperStepTiles;
        // Past an odd number of tiles, the last is taken again, and its operands are zeros.
        loaders[i / kHopperStepTiles].Load(
            cursor.stage * Shared::kWeightBytes + i / kHopperStepTiles * kPairBytes,
            min(step * kHopperStepTiles + in_step, gemm.tiles() - 1), in_step);
      }
      shared.weight_ring.full[cursor.stage].ArriveAfterCopies();
    }
  });
}

// Tokens past the last keep whatever the stage held, which reaches only sums that nobody reads.
template <typename Decoder, int Tokens>
__device__ void ProduceOperands(const Gemm& gemm, const HopperSchedule& schedule,
                                HopperShared<Decoder, Tokens>& shared) {
  using Shared = HopperShared<Decoder, Tokens>;
  const int64_t tile_bytes = RoundUp(gemm.tokens, kSwizzleTokens) * Shared::kTokenBytes;
  RingCursor<Shared::kOperandStages> cursor;
  FenceBeforeBulkCopies();
  ForEachWork<Tokens>(gemm, schedule, [&](const TileWork& work, int /*index*/) {
    const Pass pass = PassAt(gemm, work.pass, Tokens);
    const uint32_t bytes =
        RoundUp(LeadOf(pass) + pass.tokens, kSwizzleTokens) * Shared::kTokenBytes;
    const std::byte* const first =
        gemm.operands.values + int64_t{pass.first_token - LeadOf(pass)} * Shared::kTokenBytes;
#pragma unroll 1
    for (int tile = work.first_step * kHopperStepTiles; tile < work.end_step * kHopperStepTiles;
         tile += Shared::kStageTiles, cursor.Advance()) {
      cursor.AwaitEmpty(shared.operand_ring());
      PhaseBarrier& full = shared.operand_ring().full[cursor.stage];
      full.ArriveExpecting(Shared::kStageTiles * bytes);
#pragma unroll
      for (int i = 0; i < Shared::kStageTiles; ++i) {
        full.StartCopy(SharedAddress(shared.operands[cursor.stage][i]),
                       first + (tile + i) * tile_bytes, bytes);
      }
    }
  });
}

// A warp that multiplies.
template <typename Decoder, int Tokens>
class Consumer {
  using Shared = HopperShared<Decoder, Tokens>;
  using BlockSums = StripSums<Tokens, SumOf<Decoder>>;
  static constexpr GemmType kType = kGemmTypeOf<Decoder>;
  static constexpr int kInstructionBytes = 32;
  static constexpr int kInstructionTokens = std::min(Tokens, 64);
  // The first operand of each instruction along a tile.
  using Parts = uint4[Shared::kTokenBytes / kInstructionBytes];

 public:
  __device__ Consumer(const Gemm& gemm, Shared& shared)
      : gemm_(gemm),
        shared_(shared),
        reader_(gemm, SharedAddress(shared.weights) + warp_ * Shared::kStripBytes,
                shared.scratch[warp_]) {}

  __device__ void Run(const HopperSchedule& schedule) {
    ForEachWork<Tokens>(gemm_, schedule, [&](const TileWork& begun, int index) {
      reader_.Seek(gemm_, begun.first_pair + warp_ / 2, warp_ % 2);
      BlockSums sums = {};
      Multiply(begun.end_step - begun.first_step, sums);
      // Worked out again, as the main loop has no registers to spare.
      const TileWork work = WorkAt<Tokens>(gemm_, schedule, Opaque(index));
      const Pass pass = PassAt(gemm_, work.pass, Tokens);
      const bool is_whole = work.end_step - work.first_step == schedule.steps;
      if (!is_whole && !GatherParts<Tokens>(schedule, work, pass, sums)) return;
      HopperEpilogue<Tokens>(gemm_, pass, work.first_pair,
                             shared_.chunks[threadIdx.x / kWarpgroupThreads])
          .Run(sums, Shared::Reader::kSumFactor);
    });
  }

 private:
  __device__ void Multiply(int steps, BlockSums& sums) {
    // wgmma adds up FP8 products in less than float, so those sums are taken over at every step.
    constexpr bool kPromotes = kType == GemmType::kFp8;
    BlockSums recent = {};
    BlockSums& running = kPromotes ? recent : sums;
    Parts even = {};
    Parts odd = {};
    PinSums(running);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, weights_.Advance()) {
      weights_.AwaitFull(shared_.weight_ring);
      TileParams params[2] = {};
      reader_.ReadParams(weights_.stage * Shared::kWeightBytes, params);
      Decode(0, params[0], even);
      Start(0, even, running, !kPromotes);
      WaitForWgmma<1>();
      PinParts(odd);
      if (step > 0 && !kPromotes) ReleaseOperands();

      Decode(1, params[1], odd);
      __syncwarp();
      if (!Shared::kHasOneRing && lane_ == 0) shared_.weight_ring.empty[weights_.stage].Arrive();
      Start(1, odd, running, true);
      WaitForWgmma<1>();
      PinParts(even);
      if (!Shared::kHasOneRing) ReleaseOperands();
      if constexpr (kPromotes) {
        Drain(odd, recent);
#pragma unroll
        for (int i = 0; i < Tokens / 2; ++i) sums[i / 4][i % 4] += recent[i / 4][i % 4];
      }
    }
    if constexpr (!kPromotes) Drain(odd, sums);
  }

  __device__ void Decode(int tile, const TileParams& params, Parts& parts) const {
    uint4 octets[kLaneOctets];
    reader_.Decode(weights_.stage * Shared::kWeightBytes, tile, params, octets);
#pragma unroll
    for (int unit = 0; unit < kTileUnits; ++unit) {
      const uint4 upper = octets[2 * unit];
      const uint4 lower = octets[2 * unit + 1];
      if constexpr (kInBytes<Decoder>) {
        parts[unit] = ByteOperand<kType>(upper, lower);
      } else {
        parts[2 * unit] = {upper.x, lower.x, upper.y, lower.y};
        parts[2 * unit + 1] = {upper.z, lower.z, upper.w, lower.w};
      }
    }
  }

  // Starts to multiply one of a step's tiles.
  __device__ void Start(int tile, Parts& parts, BlockSums& sums, bool accumulate) {
    using Operand = std::conditional_t<kInBytes<Decoder>, std::byte, typename Decoder::Operand>;
    const uint64_t first = DescribeOperand<Shared::kTokenBytes>(
        SharedAddress(Shared::kHasOneRing ? shared_.operands[weights_.stage][tile]
                                          : shared_.operands[operands_.stage][0]));
    if constexpr (!Shared::kHasOneRing) {
      operands_.AwaitFull(shared_.operand_ring());
      operands_.Advance();
    }
    PinParts(parts);
    FenceWgmma();
#pragma unroll
    for (int part = 0; part < std::extent_v<Parts>; ++part) {
#pragma unroll
      for (int token = 0; token < Tokens; token += kInstructionTokens) {
        Wgmma<Operand, kInstructionTokens>(
            parts[part], first + (token * Shared::kTokenBytes + part * kInstructionBytes) / 16,
            sums + token / 8, accumulate || part > 0);
      }
    }
    CommitWgmma();
  }

  __device__ void Drain(Parts& last, BlockSums& sums) {
    WaitForWgmma<0>();
    PinParts(last);
    PinSums(sums);
    ReleaseOperands();
  }

  // The oldest stage that the warp holds.
  __device__ void ReleaseOperands() {
    if (lane_ == 0) shared_.operand_ring().empty[released_.stage].Arrive();
    released_.Advance();
  }

  __device__ static void PinParts(Parts& parts) {
#pragma unroll
    for (uint4& part : parts) {
      Pin(part.x);
      Pin(part.y);
      Pin(part.z);
      Pin(part.w);
    }
  }

  __device__ static void PinSums(BlockSums& sums) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) Pin(sums[i / 4][i % 4]);
  }

  const Gemm& gemm_;
  Shared& shared_;
  const int lane_ = threadIdx.x % kWarpSize;
  const int warp_ = WarpIndex();
  typename Shared::Reader reader_;
  RingCursor<Shared::kWeightStages> weights_;
  RingCursor<Shared::kOperandStages> operands_;
  RingCursor<Shared::kOperandStages> released_;
};

template <typename Decoder, int Tokens>
__global__ __launch_bounds__(kHopperThreads,
                             1) void HopperGemm(const __grid_constant__ Gemm gemm,
                                                const __grid_constant__ HopperSchedule schedule) {
  // An even share of the registers is 168 for a thread, which is too few beside 128 sums.
  constexpr bool kMovesRegisters = Tokens * (kGemmTypeOf<Decoder> == GemmType::kFp8 ? 2 : 1) > 128;
  extern __shared__ __align__(kSwizzleAlignment) std::byte swizzled[];
  auto& shared = *reinterpret_cast<HopperShared<Decoder, Tokens>*>(swizzled);
  InitializeRings(shared);
  const int producer = WarpIndex() - kConsumerWarps;
  if (producer < 0) {
    if constexpr (kMovesRegisters) RaiseRegistersTo<232>();
    AwaitEarlierKernels();
    Consumer<Decoder, Tokens>(gemm, shared).Run(schedule);
  } else {
    if constexpr (kMovesRegisters) LowerRegistersTo<40>();
    if (producer < kWeightWarps) ProduceWeights(gemm, schedule, shared, producer);
    AwaitEarlierKernels();
    if (threadIdx.x == kHopperThreads - kWarpSize) ProduceOperands(gemm, schedule, shared);
  }
}

template <typename Decoder, int Tokens>
void LaunchAs(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  // This also settles any list of passes.
  LaunchPrepareOperands(queue, gemm);
  const HopperSchedule schedule = ScheduleHopperGemm(queue, gemm, workspace);
  constexpr size_t kSharedBytes = sizeof(HopperShared<Decoder, Tokens>);
  static_assert(kSharedBytes <= kMostSharedBytes);
  Launch(queue, {dim3(schedule.blocks), dim3(kHopperThreads), kSharedBytes},
         HopperGemm<Decoder, Tokens>, gemm, schedule);
}

}  // namespace

template <int BuildUnit>
void LaunchHopperGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  WithGemmDecoder(gemm, [&]<typename Decoder>(Decoder) {
    if constexpr (kBuildUnitOf<Decoder> % kHopperBuildUnits == BuildUnit) {
      const int tokens = gemm.choice.block_tokens;
      if constexpr (kIsCommon<Decoder>) {
        if (tokens == 16) return LaunchAs<Decoder, 16>(queue, gemm, workspace);
        if (tokens == 32) return LaunchAs<Decoder, 32>(queue, gemm, workspace);
        if (tokens == 256) return LaunchAs<Decoder, 256>(queue, gemm, workspace);
      }
      if (tokens == 64) return LaunchAs<Decoder, 64>(queue, gemm, workspace);
      LaunchAs<Decoder, 128>(queue, gemm, workspace);
    }
  });
}

}  // namespace bitsift::gpu
