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
  constexpr bool kBf16 = std::is_same_v<typename Decoder::Operand, __nv_bfloat16>;
  if (gemm.passes.list != nullptr && !gemm.passes.are_settled) AwaitEarlierKernels();
  const TeamSchedule<Tile> schedule(gemm, launch);
  Pipeline pipeline(gemm, launch, schedule);
  pipeline.StartWeights();

  const OperandLatch latch(launch.workspace.latch, gemm.tokens);
  const float resident_scale = AwaitOperands<kBf16>(gemm, launch, latch);
  pipeline.StartOperands();
  if (gemm.preparer == Preparer::kFirstBlocks) latch.Leave();

  MmaEpilogue<Tile>(gemm, launch).Clear();
  // If the passes are combined, even a team with no tiles has a part in finishing the block.
  const int count = max(schedule.count(), gemm.combines() ? 1 : 0);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    Sums<Tile> sums = {};
    pipeline.Multiply(schedule[i], sums);
    // Worked out again, as the main loop has no registers to spare.
    const Segment segment = schedule[Opaque(i)];
    const MmaEpilogue<Tile> epilogue(gemm, launch, resident_scale);
    if (!gemm.combines()) {
      epilogue.Share(sums, Pipeline::kSumFactor);
    } else if (segment.tiles > 0) {
      epilogue.Combine(sums, Pipeline::kSumFactor, segment);
    }
    if (!gemm.combines() || i + 1 == count) epilogue.Finish(segment);
  }
}

// Calls visit(Tile()) with the tiling of a choice.
template <typename Visitor>
void WithSmallTile(const KernelChoice& choice, Visitor visit) {
  if (choice.block_tokens == 8) return visit(Tiling<8>());
  visit(Tiling<16>());
}

namespace {

// Two blocks fit a multiprocessor, so the next kernel's can start beside this one's.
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
