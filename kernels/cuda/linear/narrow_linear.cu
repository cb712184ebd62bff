// The fused product for up to 16 tokens. It waits for memory and is soon over, so it fetches its
// first weights before anything else, and makes its own operands where it can.

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace bitsift::gpu {
namespace {

// What PrepareToken handles, which is all that a Llama has.
bool HasSimpleInputs(const Product& product) {
  const Inputs& inputs = product.inputs;
  const auto is_aligned = [](const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
  };
  return product.passes.list == nullptr && product.matrices[0].input_map.empty() &&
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
__device__ void PrepareToken(const Product& product, int token, uint2* operands, float* scale) {
  const Norm& norm = product.inputs.norm;
  const auto* values = reinterpret_cast<const float4*>(InputOf(product.inputs, token));
  const int quads = product.inputs.columns / 4;
  const auto weighted = [&](float4 x, int quad) {
    return Normed ? Times(x, reinterpret_cast<const float4*>(norm.weight)[quad]) : x;
  };
  // A thread keeps its first quads, which are all of them in a row of 4,096.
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
    *scale =
        narrowing.scale * (Normed ? rsqrtf(totals.x / product.inputs.columns + norm.epsilon) : 1);
  const auto store = [&, inverse = narrowing.inverse](int quad, float4 x) {
    operands[quad] = {NarrowPair(x.x * inverse, x.y * inverse, Bf16),
                      NarrowPair(x.z * inverse, x.w * inverse, Bf16)};
  };
  for_each_quad(store, [&](int quad) { store(quad, weighted(values[quad], quad)); });
  if (quads + threadIdx.x < product.tiles() * (kTileColumns / 4))
    operands[quads + threadIdx.x] = {};
}

// Holds the blocks back until all the operands are made. Tokens go to the blocks that come first,
// so none waits for a block that has not started.
class Gate {
 public:
  __device__ Gate(unsigned* counts, int tokens) : counts_(counts), tokens_(tokens) {}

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

  // The acquire that pairs with it. The barrier passes it on to the other threads.
  __device__ void Wait() const {
    if (threadIdx.x == 0) {
      while (LoadAcquire(counts_ + kDelivered) < tokens_) __nanosleep(40);
    }
    __syncthreads();
  }

  // Once every block has passed, nobody reads the count again.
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
                             2) void NarrowLinear(const __grid_constant__ Product product,
                                                  int split_tiles, Teamwork teamwork) {
  constexpr bool kBf16 = std::is_same_v<typename Decoder::Operand, __nv_bfloat16>;
  extern __shared__ uint4 shared_memory[];
  __shared__ float resident_scale;
  auto& shared = *reinterpret_cast<typename MmaPipeline<Decoder, Tile>::Shared*>(shared_memory);
  const Share<Tile> share(product, split_tiles);
  if (share.pass.tokens == 0) return;
  const bool resident = product.preparer == Preparer::kEveryBlock;
  const bool gated = product.preparer == Preparer::kFirstBlocks;
  MmaPipeline<Decoder, Tile> pipeline(product, share, shared, resident);
  pipeline.StartWeights();
  const Finisher<Tile> finisher(product, share.pass);
  AwaitEarlierKernels();

  const Gate gate(teamwork.gate, product.tokens);
  float* const scales = resident ? &resident_scale : product.operands.scales;
  auto* const operands = resident ? reinterpret_cast<uint2*>(shared.stages.operands)
                                  : reinterpret_cast<uint2*>(product.operands.values);
#pragma unroll 1
  for (int token = resident ? 0
                   : gated  ? gate.TakeTicket()
                            : product.tokens;
       token < product.tokens; token += gate.blocks()) {
    uint2* row = operands + token * product.tiles() * (kTileColumns / 4);
    if (product.inputs.norm.kind == NormKind::kNone) {
      PrepareToken<false, kBf16>(product, token, row, scales + token);
    } else {
      PrepareToken<true, kBf16>(product, token, row, scales + token);
    }
    if (gated) gate.Deliver();
  }
  if (resident) __syncthreads();
  if (gated) gate.Wait();
  pipeline.StartOperands();
  if (gated) gate.Leave();

  Sums<Tile> sums = {};
  pipeline.Run(sums);
  finisher.Run(sums, shared.sums, scales, teamwork);
}

template <typename Decoder, typename Tile>
void LaunchAs(const Queue& queue, Product& product, const Teamwork& teamwork) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  if (!HasSimpleInputs(product)) {
    LaunchPrepareOperands(queue, product);
  } else if (product.tokens == 1 && product.tiles() <= Pipeline::kResidentTiles) {
    product.preparer = Preparer::kEveryBlock;
  } else {
    product.preparer = Preparer::kFirstBlocks;
  }
  LaunchBlocks<Tile>(queue, NarrowLinear<Decoder, Tile>, sizeof(typename Pipeline::Shared), product,
                     teamwork);
}

}  // namespace

void LaunchNarrowLinear(const Queue& queue, Product product, const Teamwork& teamwork) {
  const auto launch = [&]<typename Decoder>(Decoder) {
    if (product.choice.block_tokens == 8)
      return LaunchAs<Decoder, Tiling<8, 1>>(queue, product, teamwork);
    LaunchAs<Decoder, Tiling<16, 2>>(queue, product, teamwork);
  };
  WithDecoder(product.format.codec, product.precision, [&]<typename Decoder>(Decoder decoder) {
    if constexpr (Decoder::kScaled && Decoder::kCommon) {
      if (product.has_plain_terms()) return launch(ScalingSums<Decoder>());
    }
    launch(decoder);
  });
}

}  // namespace bitsift::gpu
