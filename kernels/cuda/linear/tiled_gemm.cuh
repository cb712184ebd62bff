// The tiled GEMM, for middle and large batches on any GPU. A block takes one tile of the outputs.
#pragma once

#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace bitsift::gpu {
namespace {

template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads,
                             1) void TiledGemm(const __grid_constant__ Gemm gemm,
                                               const __grid_constant__ MmaLaunch launch) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  const TeamSchedule<Tile> schedule(gemm, launch);
  Pipeline pipeline(gemm, launch, schedule);
  pipeline.StartWeights();
  AwaitEarlierKernels();
  if (schedule.count() == 0) return;
  pipeline.StartOperands();
  const Segment segment = schedule[0];
  Sums<Tile, SumOf<Decoder>> sums = {};
  pipeline.Multiply(segment, sums);
  const MmaEpilogue<Tile> epilogue(gemm, launch);
  // The sums take the place of the stages.
  __syncthreads();
  epilogue.Share(sums, Pipeline::kSumFactor, segment);
  epilogue.Finish(schedule.RoundAt(0));
}

}  // namespace

template <int BuildUnit>
void LaunchTiledGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  WithGemmDecoder(gemm, [&]<typename Decoder>(Decoder) {
    if constexpr (kBuildUnitOf<Decoder> == BuildUnit) {
      const auto launch = [&]<typename Tile>(Tile) {
        LaunchMma<Decoder, Tile>(queue, TiledGemm<Decoder, Tile>, gemm, workspace);
      };
      if constexpr (kIsCommon<Decoder>) {
        if (gemm.choice.block_tokens == 32) return launch(Tiling<32>());
      }
      launch(Tiling<64>());
    }
  });
}

}  // namespace bitsift::gpu
