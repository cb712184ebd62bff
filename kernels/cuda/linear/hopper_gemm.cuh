// The GEMM for middle and large batches on Hopper. Weights are dequantized into registers,
// which is where wgmma may take its first operand from; tokens come by bulk copies, already in the
// order of its second. Each of a block's two warpgroups has its own columns, so one decodes while
// the tensor cores work for the other. It is compiled for sm_90a alone.
#pragma once

#include "kernels/cuda/device/hopper_ptx.cuh"
#include "kernels/cuda/linear/operands.cuh"
#include "kernels/cuda/linear/weight_stream.cuh"

namespace bitsift::gpu {
namespace {

template <typename Decoder, typename Tile>
class HopperPipeline {
  static constexpr GemmType kType = kGemmTypeOf<Decoder>;
  static constexpr int kRowBytes = TileOperandBytes(kType);
  using OperandStage = std::byte[Tile::kStepTiles][Tile::kTokens][kRowBytes];
  using Weights = WeightStream<Decoder, Tile>;
  using BlockSums = Sums<Tile, SumOf<Decoder>>;
  static constexpr int kStages =
      std::min<int>((224 << 10) / (Weights::kStageBytes + sizeof(OperandStage)), 6);
  static constexpr int kAhead = kStages - 1;

 public:
  static constexpr int kAlignment = kSwizzleTokens * 128;

  struct Shared {
    union {
      struct {
        OperandStage operands[kStages];
        WeightStage<Decoder> weights[kStages];
      } stages;
      SharedSums<Tile> sums;
    };
    CopyBarrier landed[kStages][Tile::kStepTiles];
  };

  __device__ HopperPipeline(const Gemm& gemm, const BlockTile<Tile>& block, Shared& shared)
      : shared_(shared),
        steps_(CeilDiv(block.tiles - place_.tile, Tile::kStepTiles)),
        weights_(gemm, block, place_, shared.stages.weights[0]),
        tile_bytes_(RoundUp(gemm.tokens, kSwizzleTokens) * kRowBytes),
        copy_bytes_(RoundUp(block.pass.tokens, kSwizzleTokens) * kRowBytes),
        operands_(gemm.operands.values + (block.first_tile + place_.tile) * tile_bytes_ +
                  block.pass.first_token * kRowBytes) {}

  __device__ void Start() {
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) {
      if (stage < steps_) weights_.LoadNext(stage * Weights::kStageBytes);
      CommitCopies();
    }
    if (threadIdx.x < kStages * Tile::kStepTiles) (&shared_.landed[0][0])[threadIdx.x].Initialize();
    __syncthreads();
    AwaitEarlierKernels();
    FenceBeforeBulkCopies();
#pragma unroll 1
    for (int stage = 0; stage < min(kAhead, steps_); ++stage) LoadOperands(stage);
  }

  __device__ void Run(BlockSums& sums) {
    // wgmma adds up FP8 products in less than float, so those sums are taken over every few tiles.
    constexpr int kFp8Steps = 2;
    BlockSums recent = {};
    int spent = kAhead;
    int stage = 0;
    uint32_t parity = 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      WaitForCopies<kAhead - 1>();
      __syncwarp();
      const auto refill = [&] {
        // Past this barrier all four warps have waited for the wgmma that read `spent`.
        SyncWarpgroup();
        if (step + kAhead < steps_) {
          weights_.LoadNext(spent * Weights::kStageBytes);
          LoadOperands(spent);
        }
        CommitCopies();
      };
      if constexpr (kType == GemmType::kFp8) {
        Multiply(stage, parity, recent, step % kFp8Steps != 0, refill);
        if ((step + 1) % kFp8Steps == 0 || step + 1 == steps_)
          ForEachSum(
              [&](int side, int group, int i) { sums[side][group][i] += recent[side][group][i]; });
      } else {
        Multiply(stage, parity, sums, true, refill);
      }
      spent = stage;
      stage = stage == kAhead ? 0 : stage + 1;
      parity ^= stage == 0;
    }
  }

 private:
  static constexpr int kInstructionBytes = 32;
  static constexpr int kParts = kRowBytes / kInstructionBytes;

  template <typename Visitor>
  __device__ static void ForEachSum(Visitor visit) {
#pragma unroll
    for (int i = 0; i < 8 * Tile::kTokenGroups; ++i) visit(i / 4 % 2, i / 8, i % 4);
  }

  // Tokens past the last keep whatever the stage held, which reaches only sums that nobody reads.
  __device__ void LoadOperands(int stage) {
    if (threadIdx.x % kWarpgroupThreads == 0) {
      shared_.landed[stage][place_.tile].StartCopy(shared_.stages.operands[stage][place_.tile],
                                                   operands_, copy_bytes_);
    }
    operands_ += Tile::kStepTiles * tile_bytes_;
  }

  // The first operand of each instruction along a tile.
  __device__ static uint4 Part(const uint4 (&octets)[kLaneOctets], int part) {
    if constexpr (kInBytes<Decoder>) {
      return ByteOperand<kType>(octets[2 * part], octets[2 * part + 1]);
    } else {
      const uint4 upper = octets[part / 2 * 2];
      const uint4 lower = octets[part / 2 * 2 + 1];
      if (part % 2 == 0) return {upper.x, lower.x, upper.y, lower.y};
      return {upper.z, lower.z, upper.w, lower.w};
    }
  }

  // Calls `meanwhile` while the tensor cores work.
  template <typename Work>
  __device__ void Multiply(int stage, uint32_t parity, BlockSums& sums, bool accumulate,
                           Work meanwhile) {
    using Operand = std::conditional_t<kInBytes<Decoder>, std::byte, typename Decoder::Operand>;
    const TilePair tiles = weights_.Decode(stage * Weights::kStageBytes);
    uint4 parts[2][kParts];
    const auto pin_registers = [&] {
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        uint4& part = parts[i % 2][i / 2];
        Pin(part.x);
        Pin(part.y);
        Pin(part.z);
        Pin(part.w);
      }
      ForEachSum([&](int side, int group, int i) { Pin(sums[side][group][i]); });
    };
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) parts[i % 2][i / 2] = Part(tiles.octets[i % 2], i / 2);
    const uint64_t first =
        DescribeOperand<kRowBytes>(SharedAddress(shared_.stages.operands[stage][place_.tile]));
    shared_.landed[stage][place_.tile].Wait(parity);
    pin_registers();
    FenceWgmma();
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
#pragma unroll
      for (int token = 0; token < Tile::kTokens; token += kWgmmaTokens) {
        Wgmma<Operand>(parts[i % 2][i / 2],
                       first + (token * kRowBytes + i / 2 * kInstructionBytes) / 16,
                       sums[i % 2] + token / kMmaTokens, accumulate || i >= 2);
      }
    }
    CommitWgmma();
    meanwhile();
    WaitForWgmma();
    pin_registers();
  }

  const Place<Tile> place_;
  Shared& shared_;
  const int steps_;  // of the warpgroup
  Weights weights_;
  const int64_t tile_bytes_;
  const uint32_t copy_bytes_;
  const std::byte* operands_;
};

template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads, 1) void HopperGemm(const __grid_constant__ Gemm gemm,
                                                               int split_tiles,
                                                               SplitKWorkspace workspace) {
  using Pipeline = HopperPipeline<Decoder, Tile>;
  extern __shared__ std::byte unaligned[];
  auto& shared = *reinterpret_cast<typename Pipeline::Shared*>(
      unaligned + -SharedAddress(unaligned) % Pipeline::kAlignment);
  const BlockTile<Tile> block(gemm, split_tiles);
  Pipeline pipeline(gemm, block, shared);
  pipeline.Start();
  Sums<Tile, SumOf<Decoder>> sums = {};
  pipeline.Run(sums);
  Epilogue<Tile>(gemm, block.pass).Run(sums, shared.sums, gemm.operands.scales, workspace);
}

template <typename Decoder, typename Tile>
void LaunchAs(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  using Pipeline = HopperPipeline<Decoder, Tile>;
  LaunchBlocks<Tile>(queue, HopperGemm<Decoder, Tile>,
                     sizeof(typename Pipeline::Shared) + Pipeline::kAlignment, gemm, workspace);
}

}  // namespace

template <int BuildUnit>
void LaunchHopperGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  WithGemmDecoder(gemm, [&]<typename Decoder>(Decoder) {
    if constexpr (kBuildUnitOf<Decoder> * kHopperBuildUnits / kMmaBuildUnits == BuildUnit) {
      if constexpr (kGemmTypeOf<Decoder> != GemmType::kFp8) {
        if (gemm.choice.block_tokens == kMostBlockTokens)
          return LaunchAs<Decoder, Tiling<kMostBlockTokens, 4>>(queue, gemm, workspace);
      }
      LaunchAs<Decoder, Tiling<kWgmmaTokens, 4>>(queue, gemm, workspace);
    }
  });
}

}  // namespace bitsift::gpu
