// How the small-batch kernel makes its own operands, which saves a launch.
#pragma once

#include "kernels/cuda/device/cluster.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/mma_epilogue.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace bitsift::gpu {

// The cluster's sum of `x`, and its largest `y`, which is not negative and so orders as its bits
// do.
__device__ inline float2 SumAndPeak(const Cluster& cluster, float x, float y) {
  constexpr int kMostWarps = 2 * kBlockWarps;
  __shared__ uint2 of_warps[kMostWarps];
  const uint2 of_warp = {__float_as_uint(WarpReduce(x, Sum())),
                         __reduce_max_sync(kAllLanes, __float_as_uint(y))};
  if (threadIdx.x % kWarpSize == 0)
    cluster.Broadcast(of_warps + cluster.rank * kBlockWarps + threadIdx.x / kWarpSize, of_warp);
  cluster.Sync();
  const int warp = threadIdx.x % kMostWarps;
  const uint2 other = warp < cluster.size * kBlockWarps ? of_warps[warp] : uint2{};
  return {WarpReduce<kMostWarps>(__uint_as_float(other.x), Sum()),
          __uint_as_float(__reduce_max_sync(kAllLanes, other.y))};
}

// The blocks of a cluster make the operands of `rows` rows of the input under one scale, which they
// return. Each block reads a share of the input, and gets all the operands. A barrier must follow.
template <bool Bf16>
__device__ float PrepareRows(const Gemm& gemm, const Cluster& cluster, int token, int rows,
                             uint2* operands) {
  // A thread has so many quads in flight, and keeps its first ones from the survey to the stores.
  constexpr int kBatch = 4;
  const Norm& norm = gemm.inputs.norm;
  const bool normed = norm.kind != NormKind::kNone;
  const auto* values = reinterpret_cast<const float4*>(InputOf(gemm.inputs, token));
  const int quads = rows * gemm.inputs.columns / 4;
  const int padded_quads = rows * gemm.tiles() * (kTileColumns / 4);
  const int threads = cluster.size * kBlockThreads;
  const int thread = cluster.rank * kBlockThreads + threadIdx.x;
  float squares = 0;
  float peak = 0;
  const auto load = [&](int first, float4(&batch)[kBatch]) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int quad = first + i * threads + thread;
      const float4 x = quad < quads ? values[quad] : float4{};
      const float4 weight = normed && quad < quads
                                ? reinterpret_cast<const float4*>(norm.weight)[quad]
                                : float4{1, 1, 1, 1};
      squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
      batch[i] = Times(x, weight);
      peak = max(peak, Peak(batch[i]));
    }
  };
  const int batch_quads = kBatch * threads;
  float4 first[kBatch];
  float4 second[kBatch];
  load(0, first);
  if (batch_quads < padded_quads) load(batch_quads, second);
#pragma unroll 1
  for (int start = 2 * batch_quads; start < padded_quads; start += batch_quads) {
    float4 batch[kBatch];
    load(start, batch);
  }

  const float2 totals = SumAndPeak(cluster, squares, peak);
  const TokenScale narrowing(totals.y, GemmType::k16Bit);
  const auto store = [&, inverse = narrowing.inverse](int start, const float4(&batch)[kBatch]) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int quad = start + i * threads + thread;
      const float4 x = batch[i];
      if (quad >= padded_quads) break;
      cluster.Broadcast(operands + quad, {NarrowPair(x.x * inverse, x.y * inverse, Bf16),
                                          NarrowPair(x.z * inverse, x.w * inverse, Bf16)});
    }
  };
  store(0, first);
#pragma unroll 1
  for (int start = batch_quads; start < padded_quads; start += batch_quads) {
    if (start > batch_quads) load(start, second);
    store(start, second);
  }
  // The norm's gain is one more factor of the outputs.
  return narrowing.scale * (normed ? rsqrtf(totals.x / gemm.inputs.columns + norm.epsilon) : 1);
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

// Returns once the operands are there, whoever makes them. `resident` is where each block keeps its
// own, with Preparer::kEveryBlock, and the result is their scale.
template <bool Bf16>
__device__ float AwaitOperands(const Gemm& gemm, const Cluster& cluster, const OperandLatch& latch,
                               std::byte* resident) {
  const bool is_resident = gemm.preparer == Preparer::kEveryBlock;
  const bool latched = gemm.preparer == Preparer::kFirstBlocks;
  // A step's weights have long since pushed those of the norm out of the cache.
  constexpr int kLineFloats = 32;
  const int line = blockIdx.x * kBlockThreads + threadIdx.x;
  if (gemm.inputs.norm.weight != nullptr && line * kLineFloats < gemm.inputs.columns)
    PrefetchToL2(gemm.inputs.norm.weight + line * kLineFloats);
  if (cluster.size > 1) cluster.Sync();
  AwaitEarlierKernels();

  const auto next_token = [&] { return latched ? latch.TakeTicket() : gemm.tokens; };
  float scale = 0;
#pragma unroll 1
  for (int token = is_resident ? 0 : next_token(); token < gemm.tokens; token = next_token()) {
    std::byte* row = is_resident
                         ? resident
                         : gemm.operands.values + int64_t{token} * gemm.tiles() * 2 * kTileColumns;
    scale = PrepareRows<Bf16>(gemm, cluster, token, max(gemm.resident_rows, 1),
                              reinterpret_cast<uint2*>(row));
    if (latched && threadIdx.x == 0) gemm.operands.scales[token] = scale;
    if (latched) latch.Deliver();
  }
  if (is_resident) cluster.Sync();
  if (latched) latch.Wait();
  return scale;
}

}  // namespace bitsift::gpu
