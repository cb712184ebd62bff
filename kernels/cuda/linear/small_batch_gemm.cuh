// The small-batch GEMM, for up to 16 tokens. It is bound by memory and soon over, so it fetches its
// first weights before anything else, and prepares its own operands where it can, to save a launch.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace bitsift::gpu {
namespace {

// Whether PrepareToken can make the operands, as it can for every GEMM of a Llama.
bool HasSimpleInputs(const Gemm& gemm) {
  const Inputs& inputs = gemm.inputs;
  const auto is_aligned = [](const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
  };
  return gemm.passes.list == nullptr && gemm.matrices[0].input_map.empty() &&
         inputs.norm.kind != NormKind::kLayer && inputs.norm.bias == nullptr &&
         inputs.columns % 4 == 0 && is_aligned(inputs.values) && is_aligned(inputs.norm.weight);
}

// The block's sum of `x`, if it is wanted, and its largest `y`.
template <bool WantsSum>
__device__ float2 SumAndPeak(float x, float y) {
  __shared__ float2 of_warps[kBlockWarps];
  // The peak is not negative, so it orders as its bits do.
  const float2 of_warp = {WantsSum ? WarpReduce(x, Sum()) : 0,
                          __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(y)))};
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  const float2 other = of_warps[threadIdx.x % kBlockWarps];
  return {WantsSum ? WarpReduce<kBlockWarps>(other.x, Sum()) : 0,
          __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(other.y)))};
}

// The block makes a token's operands, in shared or global memory. A barrier must follow.
template <bool Normed, bool Bf16>
__device__ void PrepareToken(const Gemm& gemm, int token, uint2* operands, float* scale) {
  const Norm& norm = gemm.inputs.norm;
  const auto* values = reinterpret_cast<const float4*>(InputOf(gemm.inputs, token));
  const int quads = gemm.inputs.columns / 4;
  const auto weighted = [&](float4 x, int quad) {
    return Normed ? Times(x, reinterpret_cast<const float4*>(norm.weight)[quad]) : x;
  };
  // The row is read twice: for its norm and peak, and then to be stored. A thread keeps its first
  // four quads in registers between the two, which covers a row of 4,096.
  constexpr int kKept = 4;
  float4 kept[kKept] = {};
  float squares = 0;
  float peak = 0;
  const auto survey = [&](int quad) {
    const float4 x = values[quad];
    if (Normed) squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
    const float4 result = weighted(x, quad);
    peak = max(peak, Peak(result));
    return result;
  };
  const int first_unkept = quads >= kKept * kBlockThreads ? kKept * kBlockThreads : 0;
  const auto for_each_quad = [&](auto of_kept, auto of_other) {
    if (first_unkept > 0) {
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        of_kept(i * kBlockThreads + static_cast<int>(threadIdx.x), kept[i]);
    }
#pragma unroll 4
    for (int quad = first_unkept + threadIdx.x; quad < quads; quad += kBlockThreads) of_other(quad);
  };
  for_each_quad([&](int quad, float4& x) { x = survey(quad); }, survey);

  const float2 totals = SumAndPeak<Normed>(squares, peak);
  // The norm's gain is one more factor of the outputs.
  const TokenScale narrowing(totals.y, GemmType::k16Bit);
  if (threadIdx.x == 0)
    *scale = narrowing.scale * (Normed ? rsqrtf(totals.x / gemm.inputs.columns + norm.epsilon) : 1);
  const auto store = [&, inverse = narrowing.inverse](int quad, float4 x) {
    operands[quad] = {NarrowPair(x.x * inverse, x.y * inverse, Bf16),
                      NarrowPair(x.z * inverse, x.w * inverse, Bf16)};
  };
  for_each_quad(store, [&](int quad) { store(quad, weighted(values[quad], quad)); });
  if (quads + threadIdx.x < gemm.tiles() * (kTileColumns / 4)) operands[quads + threadIdx.x] = {};
}

// A latch across the grid, which holds every block back until all the operands are made. Tokens go
// to the blocks that start first, so no block waits for one that has not started.
class OperandLatch {
 public:
  __device__ OperandLatch(unsigned* counts, int tokens) : counts_(counts), tokens_(tokens) {}

  __device__ int blocks() const { return gridDim.x * gridDim.y; }

  __device__ int TakeTicket() const {
    __shared__ int ticket;
    if (threadIdx.x == 0) ticket = atomicInc(counts_ + kTickets, blocks() - 1);
    __syncthreads();
    return ticket;
  }

  // A release (PTX manual, release patterns): each thread's fence, and then the barrier, order its
  // stores before the count.
  __device__ void Deliver() const {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(counts_ + kDelivered, 1);
  }

  // The acquire that pairs with Deliver's release. The barrier passes it on to the other threads.
  __device__ void Wait() const {
    if (threadIdx.x == 0) {
      while (LoadAcquire(counts_ + kDelivered) < tokens_) __nanosleep(40);
    }
    __syncthreads();
  }

  // The last block to leave resets the count of tokens delivered, which nobody reads again.
  __device__ void Leave() const {
    if (threadIdx.x == 0 && atomicInc(counts_ + kPassed, blocks() - 1) == blocks() - 1)
      atomicExch(counts_ + kDelivered, 0);
  }

 private:
  enum { kTickets, kDelivered, kPassed };

  unsigned* counts_;
  unsigned tokens_;
};

// Two blocks fit a multiprocessor, so the next kernel's can start beside this one's.
template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads,
                             2) void SmallBatchGemm(const __grid_constant__ Gemm gemm,
                                                    int split_tiles, SplitKWorkspace workspace) {
  constexpr bool kBf16 = std::is_same_v<typename Decoder::Operand, __nv_bfloat16>;
  extern __shared__ uint4 shared_memory[];
  __shared__ float resident_scale;
  auto& shared = *reinterpret_cast<typename MmaPipeline<Decoder, Tile>::Shared*>(shared_memory);
  const BlockTile<Tile> block(gemm, split_tiles);
  if (block.pass.tokens == 0) return;
  const bool resident = gemm.preparer == Preparer::kEveryBlock;
  const bool latched = gemm.preparer == Preparer::kFirstBlocks;
  MmaPipeline<Decoder, Tile> pipeline(gemm, block, shared, resident);
  pipeline.StartWeights();
  const Epilogue<Tile> epilogue(gemm, block.pass);
  AwaitEarlierKernels();

  const OperandLatch latch(workspace.latch, gemm.tokens);
  float* const scales = resident ? &resident_scale : gemm.operands.scales;
  auto* const operands = resident ? reinterpret_cast<uint2*>(shared.stages.operands)
                                  : reinterpret_cast<uint2*>(gemm.operands.values);
  // With resident operands, every block prepares the one token. With the latch, a block prepares
  // the token whose number is its ticket, if there is one. Otherwise an earlier kernel has prepared
  // all.
  int first_token = gemm.tokens;
  if (resident) {
    first_token = 0;
  } else if (latched) {
    first_token = latch.TakeTicket();
  }
#pragma unroll 1
  for (int token = first_token; token < gemm.tokens; token += latch.blocks()) {
    uint2* row = operands + token * gemm.tiles() * (kTileColumns / 4);
    if (gemm.inputs.norm.kind == NormKind::kNone) {
      PrepareToken<false, kBf16>(gemm, token, row, scales + token);
    } else {
      PrepareToken<true, kBf16>(gemm, token, row, scales + token);
    }
    if (latched) latch.Deliver();
  }
  if (resident) __syncthreads();
  if (latched) latch.Wait();
  pipeline.StartOperands();
  if (latched) latch.Leave();

  Sums<Tile> sums = {};
  pipeline.Run(sums);
  epilogue.Run(sums, shared.sums, scales, workspace);
}

template <typename Decoder, typename Tile>
void LaunchSmallBatchAs(const Queue& queue, Gemm gemm, const SplitKWorkspace& workspace) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  if (!HasSimpleInputs(gemm)) {
    LaunchPrepareOperands(queue, gemm);
  } else if (gemm.tokens == 1 && gemm.tiles() <= Pipeline::kResidentTiles) {
    gemm.preparer = Preparer::kEveryBlock;
  } else {
    gemm.preparer = Preparer::kFirstBlocks;
  }
  LaunchBlocks<Tile>(queue, SmallBatchGemm<Decoder, Tile>, sizeof(typename Pipeline::Shared), gemm,
                     workspace);
}

}  // namespace

template <int BuildUnit>
void LaunchSmallBatchGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace) {
  const auto launch = [&]<typename Decoder>(Decoder) {
    if (gemm.choice.block_tokens == 8)
      return LaunchSmallBatchAs<Decoder, Tiling<8, 1>>(queue, gemm, workspace);
    LaunchSmallBatchAs<Decoder, Tiling<16, 2>>(queue, gemm, workspace);
  };
  WithDecoder(gemm.format.codec, gemm.precision, [&]<typename Decoder>(Decoder decoder) {
    if constexpr (kBuildUnitOf<Decoder> == BuildUnit) {
      if constexpr (Decoder::kScaled && Decoder::kCommon) {
        if (gemm.has_plain_scales()) return launch(ScalingSums<Decoder>());
      }
      launch(decoder);
    }
  });
}

}  // namespace bitsift::gpu
