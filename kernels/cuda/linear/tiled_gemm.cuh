// The tiled GEMM, for middle and large batches on any GPU. It dequantizes weights in registers.
#pragma once

#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace bitsift::gpu {
namespace {

template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads, 1) void TiledGemm(const __grid_constant__ Gemm gemm,
                                                              int split_tiles,
                                                              SplitKWorkspace workspace) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<typename MmaPipeline<Decoder, Tile>::Shared*>(shared_memory);
  const BlockTile<Tile> block(gemm, split_tiles);
  if (block.pass.tokens == 0) return;
  MmaPipeline<Decoder, Tile> pipeline(gemm, block, shared, false);
  pipeline.StartWeights();
  AwaitEarlierKernels();
  pipeline.StartOperands();
  Sums<Tile, SumOf<Decoder>> sums = {};
  pipeline.Run(sums);
  Epilogue<Tile>(gemm, block.pass).Run(sums, shared.sums, gemm.operands.scales, workspace);
}

template <typename Decoder, typename Tile>
void LaunchTiledAs(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  LaunchBlocks<Tile>(queue, TiledGemm<Decoder, Tile>,
                     sizeof(typename MmaPipeline<Decoder, Tile>::Shared), gemm, workspace);
}

}  // namespace

template <int BuildUnit>
void LaunchTiledGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  WithGemmDecoder(gemm, [&]<typename Decoder>(Decoder) {
    if constexpr (kBuildUnitOf<Decoder> == BuildUnit) {
      if constexpr (!kInBytes<Decoder>) {
        if (gemm.choice.block_tokens == 32)
          return LaunchTiledAs<Decoder, Tiling<32, 4>>(queue, gemm, workspace);
      }
      LaunchTiledAs<Decoder, Tiling<64, 4>>(queue, gemm, workspace);
    }
  });
}

}  // namespace bitsift::gpu
