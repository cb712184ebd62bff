// The small-batch GEMM, for up to 16 tokens. It is bound by memory and soon over, so it fetches its
// first weights before anything else. Its blocks are persistent: each gets its operands once, and
// then streams through its rows without a pause.
#pragma once

#include "kernels/cuda/linear/mma_pipeline.cuh"
#include "kernels/cuda/linear/small_batch_operands.cuh"

namespace bitsift::gpu {

template <typename Decoder, typename Tile>
__device__ void MultiplySmallBatch(const Gemm& gemm, const MmaLaunch& launch) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  if (gemm.passes.list != nullptr && !gemm.passes.are_settled) AwaitWithoutRelease();
  const TeamSchedule<Tile> schedule(gemm, launch);
  Pipeline pipeline(gemm, launch, schedule);
  pipeline.StartWeights();

  MmaEpilogue<Tile>(gemm, launch).Clear();
  if (schedule.count() > 0) MmaEpilogue<Tile>(gemm, launch).PlanAhead(schedule.RoundAt(0));

  const OperandLatch latch(launch.workspace.latch, gemm.tokens);
  const float resident_scale = AwaitOperands<Decoder, Tile>(gemm, launch, latch);
  pipeline.StartOperands();
  if (gemm.preparer == Preparer::kFirstBlocks) latch.Leave();

#pragma unroll 1
  for (int i = 0; i < schedule.count(); ++i) {
    Sums<Tile> sums = {};
    pipeline.Multiply(schedule[i], sums);
    // Worked out again, as the main loop has no registers to spare.
    const Segment segment = schedule[Opaque(i)];
    const MmaEpilogue<Tile> epilogue(gemm, launch, resident_scale);
    if (segment.tiles > 0) {
      if (gemm.combines()) {
        epilogue.Combine(sums, Pipeline::kSumFactor, segment);
      } else {
        epilogue.Share(sums, Pipeline::kSumFactor, segment);
      }
    }
    if (!schedule.EndsRound(i)) continue;
    epilogue.Finish(schedule.RoundAt(i));
    if (i + 1 == schedule.count()) return;
    // The next round's sums and plans take the same places.
    __syncthreads();
    epilogue.PlanAhead(schedule.RoundAt(i + 1));
  }
}

// Calls visit(Tile()) with the tiling of a choice.
template <typename Visitor>
void WithSmallTile(const KernelChoice& choice, Visitor visit) {
  if (choice.block_tokens == 8) return visit(Tiling<8>());
  visit(Tiling<16>());
}

namespace {

// A multiprocessor has registers for two blocks, or for one and those of another kernel.
template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads,
                             2) void SmallBatchGemm(const __grid_constant__ Gemm gemm,
                                                    const __grid_constant__ MmaLaunch launch) {
  MultiplySmallBatch<Decoder, Tile>(gemm, launch);
}

}  // namespace

template <int BuildUnit>
void LaunchSmallBatchGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  With16BitDecoder(gemm, [&]<typename Decoder>(Decoder) {
    if constexpr (kBuildUnitOf<Decoder> == BuildUnit) {
      WithSmallTile(gemm.choice, [&]<typename Tile>(Tile) {
        LaunchMma<Decoder, Tile>(queue, SmallBatchGemm<Decoder, Tile>, gemm, workspace);
      });
    }
  });
}

}  // namespace bitsift::gpu
