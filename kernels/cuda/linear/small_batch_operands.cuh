// How the small-batch kernel makes its own operands, which saves a launch.
#pragma once

#include "kernels/cuda/linear/gemm_decoders.cuh"
#include "kernels/cuda/linear/mma_epilogue.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace bitsift::gpu {

// A thread's share of an input, which is every kBlockThreads-th quad from its first.
class InputShare {
 public:
  // There are registers for the norm's weights of so many quads.
  static constexpr int kBatch = 4;

  __device__ InputShare(const Inputs& inputs, int token, int quads)
      : values_(reinterpret_cast<const float4*>(InputOf(inputs, token))),
        norm_weights_(reinterpret_cast<const float4*>(inputs.norm.weight)),
        normed_(inputs.norm.kind != NormKind::kNone),
        quads_(quads) {}

  // Calls visit(i, quad) for up to `Count` quads of the share.
  template <int Count, typename Visitor>
  __device__ void ForEach(int first, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < Count && first + i * kBlockThreads < quads_; ++i)
      visit(i, first + i * kBlockThreads);
  }

  // With the norm's weights applied. The loads come first, so that they are in flight together.
  template <int Count>
  __device__ void Load(int first, float4 (&batch)[Count]) {
    if (!normed_) {
      ForEach<Count>(first, [&](int i, int quad) { batch[i] = values_[quad]; });
      ForEach<Count>(first, [&](int i, int /*quad*/) { peak = max(peak, Peak(batch[i])); });
      return;
    }
#pragma unroll
    for (int done = 0; done < Count && first < quads_;
         done += kBatch, first += kBatch * kBlockThreads) {
      float4 weights[kBatch] = {};
      ForEach<kBatch>(first, [&](int i, int quad) {
        if (done + i >= Count) return;
        batch[done + i] = values_[quad];
        weights[i] = norm_weights_[quad];
      });
      ForEach<kBatch>(first, [&](int i, int /*quad*/) {
        if (done + i >= Count) return;
        float4& x = batch[done + i];
        squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
        x = Times(x, weights[i]);
        peak = max(peak, Peak(x));
      });
    }
  }

  // Of all that was loaded: before the norm's weights, and after them.
  float squares = 0;
  float peak = 0;

 private:
  const float4* const values_;
  const float4* const norm_weights_;
  const bool normed_;
  const int quads_;
};

// A block makes the operands of a token, or of all resident rows, under one scale, which it
// returns. A barrier must follow.
template <typename Decoder, typename Tile>
__device__ float PrepareRows(const Gemm& gemm, const MmaLaunch& launch, int token,
                             uint2* operands) {
  constexpr bool kBf16 = std::is_same_v<typename Decoder::Operand, __nv_bfloat16>;
  // A thread keeps so many quads from the survey to the stores, and loads any others twice. Only
  // the leanest kernels have registers for 14,336 columns.
  constexpr int kKept = kIsCommon<Decoder> && Tile::kTokens == kMmaTokens ? 14 : 8;
  constexpr int kBatch = InputShare::kBatch;
  const Norm& norm = gemm.inputs.norm;
  const bool normed = norm.kind != NormKind::kNone;
  const int quads = launch.input_quads;
  const int thread = Opaque(threadIdx.x);
  InputShare share(gemm.inputs, token, quads);
  // Quads past the end are never read, but without zeros they spill on sm_100 and sm_120.
  float4 kept[kKept] = {};
  share.Load(thread, kept);
  const auto for_others = [&](auto visit) {
#pragma unroll 1
    for (int first = thread + kKept * kBlockThreads; first < quads;
         first += kBatch * kBlockThreads) {
      float4 batch[kBatch] = {};
      share.Load(first, batch);
      visit(first, batch);
    }
  };
  for_others([](int /*first*/, const auto& /*batch*/) {});

  __shared__ float2 of_warps[kBlockWarps];
  const float2 totals = SumAndPeak<kBlockWarps>(of_warps, share.squares, share.peak);
  const TokenScale narrowing(totals.y, GemmType::k16Bit);
  // The norm's gain is one more factor of the outputs.
  const float scale =
      narrowing.scale * (normed ? rsqrtf(totals.x / gemm.inputs.columns + norm.epsilon) : 1);
  const auto store = [&, inverse = narrowing.inverse]<int Count>(int first,
                                                                 const float4(&batch)[Count]) {
    share.ForEach<Count>(first, [&](int i, int quad) {
      const float4 x = batch[i];
      operands[quad] = {NarrowPair(x.x * inverse, x.y * inverse, kBf16),
                        NarrowPair(x.z * inverse, x.w * inverse, kBf16)};
    });
  };
  store(thread, kept);
  for_others(store);
  if (threadIdx.x < launch.padding_quads) operands[quads + threadIdx.x] = {};
  return scale;
}

// A latch across the grid, which holds every block back until all the operands are made. A block
// takes tokens for as long as there are any, so none waits for a block that has not started.
class OperandLatch {
 public:
  __device__ OperandLatch(unsigned* counts, int tokens) : counts_(counts), tokens_(tokens) {}

  // Each block takes one ticket that is past the last token. Deliver must come between two calls.
  __device__ int TakeTicket() const {
    __shared__ int ticket;
    if (threadIdx.x == 0) ticket = atomicInc(counts_ + kTickets, tokens_ + blocks() - 1);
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

  __device__ static int blocks() { return gridDim.x * gridDim.y; }

  unsigned* counts_;
  unsigned tokens_;
};

// Returns once the operands are there, whoever makes them. With Preparer::kEveryBlock, the result
// is their scale.
template <typename Decoder, typename Tile>
__device__ float AwaitOperands(const Gemm& gemm, const MmaLaunch& launch,
                               const OperandLatch& latch) {
  const bool is_resident = gemm.preparer == Preparer::kEveryBlock;
  // A step's weights have long since pushed those of the norm out of the cache.
  constexpr int kLineFloats = 32;
  if (blockIdx.x == 0 && gemm.inputs.norm.weight != nullptr) {
#pragma unroll 1
    for (int i = threadIdx.x * kLineFloats; i < gemm.inputs.columns;
         i += kBlockThreads * kLineFloats)
      PrefetchToL2(gemm.inputs.norm.weight + i);
  }
  AwaitWithoutRelease();
  if (gemm.preparer == Preparer::kEarlierKernel) return 0;

  // One loop serves both other preparers, as each call of PrepareRows is a copy of its code.
#pragma unroll 1
  for (int token = is_resident ? 0 : latch.TakeTicket(); token < gemm.tokens;
       token = latch.TakeTicket()) {
    std::byte* row = is_resident
                         ? DynamicShared() + launch.resident_start
                         : gemm.operands.values + int64_t{token} * gemm.tiles() * 2 * kTileColumns;
    const float scale =
        PrepareRows<Decoder, Tile>(gemm, launch, token, reinterpret_cast<uint2*>(row));
    if (is_resident) {
      __syncthreads();
      return scale;
    }
    if (threadIdx.x == 0) gemm.operands.scales[token] = scale;
    latch.Deliver();
  }
  latch.Wait();
  return 0;
}

}  // namespace bitsift::gpu
