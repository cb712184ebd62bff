// Gated DeltaNet and Mamba-2, token by token, with each strip of a state in registers for its whole
// run. Runs of one token and longer runs have a kernel each.

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/recurrent/state_strip.cuh"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

// [heads][tokens], for the prefill kernel.
constexpr ScratchArray<TokenFactors> kTokenFactors{{"the decays of a recurrence"}};

__device__ const float4* QuadsAt(const float* rows, const RecurrenceOp& op, int token, int column) {
  return reinterpret_cast<const float4*>(rows + token * op.stride + column);
}

// The grid is [strips of a head][heads][sequences].
template <RecurrenceRule Rule, int Quads>
__global__ __launch_bounds__(kStripThreads) void RecurrenceDecode(
    const __grid_constant__ RecurrenceOp op) {
  const StripPlace strip(op);
  const int sequence = blockIdx.z;
  AwaitEarlierKernels();
  const int token = op.batch.run_starts[sequence];
  if (!strip.warp_has_values() || op.batch.run_starts[sequence + 1] != token + 1) return;

  const int quads = op.shape.key_size / 4;
  const auto query = KeyPart<Quads>::Load(QuadsAt(op.queries, op, token, strip.key_start), quads);
  const auto key = KeyPart<Quads>::Load(QuadsAt(op.keys, op, token, strip.key_start), quads);
  const int channel = strip.value_start + strip.lane_start();
  const float2 values = *reinterpret_cast<const float2*>(op.values + token * op.stride + channel);
  float* after = op.state.After(op.batch, sequence, strip.state_index);
  LaneState<Quads> state(op.state.Before(op.batch, sequence, strip.state_index), op.shape.key_size);

  const TokenFactors factors =
      FactorsOf<Rule>(op, token, strip.head,
                      Rule == RecurrenceRule::kDelta ? InverseLengths(query, key) : float2{});
  state.template Advance<Rule>(key, values, factors);
  state.Store(after);
  const float2 products = SumOverKeyLanes(state.Times(query));
  if (KeyLane() != 0) return;
  *reinterpret_cast<float2*>(op.output + token * op.shape.value_width() + channel) = {
      OutputOf<Rule>(factors, products.x, values.x), OutputOf<Rule>(factors, products.y, values.y)};
}

constexpr int kFactorThreads = 128;

// Takes what does not depend on the state out of the prefill kernel's serial loop. The grid is
// [tokens / kFactorThreads][heads] for kMamba2. For kDelta a token has kKeyLanes threads.
template <RecurrenceRule Rule, int Quads>
__global__ __launch_bounds__(kFactorThreads) void PrepareTokenFactors(
    const __grid_constant__ RecurrenceOp op, TokenFactors* factors) {
  const int head = blockIdx.y;
  int token = blockIdx.x * kFactorThreads + threadIdx.x;
  float2 inverse_lengths{};
  AwaitEarlierKernels();
  if constexpr (Rule == RecurrenceRule::kDelta) {
    token = token / kWarpSize * kValueLanes + ValueLane();
    const int start = op.KeyHeadOf(head) * op.shape.key_size;
    const int quads = token < op.batch.tokens ? op.shape.key_size / 4 : 0;
    inverse_lengths =
        InverseLengths(KeyPart<Quads>::Load(QuadsAt(op.queries, op, token, start), quads),
                       KeyPart<Quads>::Load(QuadsAt(op.keys, op, token, start), quads));
    if (KeyLane() != 0) return;
  }
  if (token >= op.batch.tokens) return;
  factors[int64_t{head} * op.batch.tokens + token] =
      FactorsOf<Rule>(op, token, head, inverse_lengths);
}

// The sequence that has the index-th run of several tokens, or -1. The whole warp must call it.
__device__ int FindLongRun(const Batch& batch, int index) {
  const int lane = threadIdx.x % kWarpSize;
  for (int first = 0; first < batch.sequences; first += kWarpSize) {
    const int sequence = first + lane;
    const bool is_long = sequence < batch.sequences &&
                         batch.run_starts[sequence + 1] - batch.run_starts[sequence] > 1;
    const unsigned long_lanes = __ballot_sync(kAllLanes, is_long);
    const int before = __popc(long_lanes & ((1U << lane) - 1));
    if (const unsigned found = __ballot_sync(kAllLanes, is_long && before == index))
      return first + __ffs(found) - 1;
    index -= __popc(long_lanes);
  }
  return -1;
}

// The inputs of a strip for a few tokens, in shared memory.
template <int Quads>
struct alignas(kSharedLineBytes) TokenStage {
  static constexpr int kTokens = 64 / Quads;
  static constexpr int kVectorQuads = KeyPart<Quads>::kAllQuads;

  // Starts the copies of tokens `first` on. The whole block must call it.
  __device__ void Fetch(const RecurrenceOp& op, const StripPlace& strip,
                        const TokenFactors* head_factors, int first, int count) {
    const int warp = threadIdx.x / kWarpSize;
    const float4* rows = QuadsAt(warp == 0 ? op.queries : op.keys, op, first, strip.key_start);
#pragma unroll
    for (int part = 0; part < kVectorQuads; part += kWarpSize) {
      const int quad = part + threadIdx.x % kWarpSize;
      if (4 * quad >= op.shape.key_size) continue;
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token < count)
          CopyAsync(&vectors[warp][token][quad], rows + token * (op.stride / 4) + quad);
      }
    }
    const int token = threadIdx.x / kStripQuads;
    const int quad = threadIdx.x % kStripQuads;
    if (token < count && 4 * quad < strip.values) {
      CopyAsync(&values[token][quad],
                QuadsAt(op.values, op, first + token, strip.value_start) + quad);
    }
    if (threadIdx.x < count) CopyAsync(&factors[threadIdx.x], head_factors + first + threadIdx.x);
    CommitCopies();
  }

  // Zeros the quads past the end of short keys, which no copy writes.
  __device__ void Pad(int key_size) {
    for (int quad = key_size / 4 + threadIdx.x % kWarpSize; quad < kVectorQuads;
         quad += kWarpSize) {
      for (int token = 0; token < kTokens; ++token)
        vectors[threadIdx.x / kWarpSize][token][quad] = {};
    }
  }

  __device__ KeyPart<Quads> Query(int token) const {
    return KeyPart<Quads>::Load(vectors[0][token], kVectorQuads);
  }
  __device__ KeyPart<Quads> Key(int token) const {
    return KeyPart<Quads>::Load(vectors[1][token], kVectorQuads);
  }

  static constexpr int kStripQuads = kStripValues / 4;

  float4 vectors[2][kTokens][kVectorQuads];  // queries, then keys
  float4 values[kTokens][kStripQuads];
  TokenFactors factors[kTokens];
};

// Each lane's shares of a warp's S'q for one token. The padding spreads tokens over the banks.
struct alignas(16) ProductShares {
  float2 shares[kKeyLanes][kValueLanes];
  float padding[kWarpValues];

  // Four neighbouring values, added in the order of SumOverKeyLanes.
  template <int Lanes = kKeyLanes>
  __device__ float4 Total(int quad, int first_lane = 0) const {
    if constexpr (Lanes == 1) {
      return reinterpret_cast<const float4*>(shares[first_lane])[quad];
    } else {
      const float4 a = Total<Lanes / 2>(quad, first_lane);
      const float4 b = Total<Lanes / 2>(quad, first_lane + Lanes / 2);
      return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }
};

// Takes a warp's state through the tokens of a stage. Only S'k is summed across lanes at each
// token, as the next update waits for it. The outputs are summed afterwards, all at once.
template <RecurrenceRule Rule, int Quads>
__device__ void AdvanceThroughStage(const RecurrenceOp& op, const StripPlace& strip,
                                    const TokenStage<Quads>& stage, int first, int count,
                                    LaneState<Quads>& state, ProductShares* products) {
  // A load cannot pass the store of the shares, so the key is read a token ahead.
  KeyPart<Quads> key = stage.Key(0);
#pragma unroll 4
  for (int token = 0; token < count; ++token) {
    const KeyPart<Quads> query = stage.Query(token);
    const auto* values = reinterpret_cast<const float2*>(stage.values[token]);
    state.template Advance<Rule>(key, values[strip.lane_start() / 2],
                                 TokenFactors(stage.factors[token]));
    key = stage.Key((token + 1U) % stage.kTokens);
    products[token].shares[KeyLane()][ValueLane()] = state.Times(query);
  }
  __syncwarp();
  const int token = threadIdx.x % kWarpSize / 2;
  const int quad = threadIdx.x % 2;
  if (token >= count) return;
  const float4 totals = products[token].Total(quad);
  const float4 values = stage.values[token][strip.warp_start / 4 + quad];
  const TokenFactors factors = stage.factors[token];
  float* outputs =
      op.output + (first + token) * op.shape.value_width() + strip.value_start + strip.warp_start;
  reinterpret_cast<float4*>(outputs)[quad] = {
      OutputOf<Rule>(factors, totals.x, values.x), OutputOf<Rule>(factors, totals.y, values.y),
      OutputOf<Rule>(factors, totals.z, values.z), OutputOf<Rule>(factors, totals.w, values.w)};
}

// The grid is [strips of a head][heads][runs of several tokens, or more]. The blocks that have work
// come first, so that they spread evenly over the multiprocessors.
template <RecurrenceRule Rule, int Quads>
__global__ __launch_bounds__(kStripThreads) void RecurrencePrefill(
    const __grid_constant__ RecurrenceOp op, const TokenFactors* factors) {
  constexpr int kTokens = TokenStage<Quads>::kTokens;
  __shared__ TokenStage<Quads> stages[2];
  __shared__ ProductShares products[kStripThreads / kWarpSize][kTokens];
  const StripPlace strip(op);
  for (TokenStage<Quads>& stage : stages) stage.Pad(op.shape.key_size);
  AwaitEarlierKernels();
  const int sequence = FindLongRun(op.batch, blockIdx.z);
  if (sequence < 0) return;

  const int start = op.batch.run_starts[sequence];
  const int end = op.batch.run_starts[sequence + 1];
  factors += int64_t{strip.head} * op.batch.tokens;
  stages[0].Fetch(op, strip, factors, start, min(kTokens, end - start));
  const bool works = strip.warp_has_values();
  LaneState<Quads> state(works ? op.state.Before(op.batch, sequence, strip.state_index) : nullptr,
                         op.shape.key_size);
  for (int first = start, turn = 0; first < end; first += kTokens, turn ^= 1) {
    WaitForCopies<0>();
    __syncthreads();
    const int next = first + kTokens;
    if (next < end) stages[turn ^ 1].Fetch(op, strip, factors, next, min(kTokens, end - next));
    if (works) {
      AdvanceThroughStage<Rule>(op, strip, stages[turn], first, min(kTokens, end - first), state,
                                products[threadIdx.x / kWarpSize]);
    }
  }
  if (works) state.Store(op.state.After(op.batch, sequence, strip.state_index));
}

template <RecurrenceRule Rule, int Quads>
void LaunchRecurrence(const Queue& queue, const RecurrenceOp& op, TokenFactors* factors) {
  const Batch& batch = op.batch;
  const int strips = CeilDiv(op.shape.value_size, kStripValues);
  if (batch.longest_run > 1) {
    const int64_t threads =
        int64_t{batch.tokens} * (Rule == RecurrenceRule::kDelta ? kKeyLanes : 1);
    Launch(queue, {dim3(CeilDiv(threads, kFactorThreads), op.shape.heads), kFactorThreads},
           PrepareTokenFactors<Rule, Quads>, op, factors);
    // Each run of several tokens takes at least one of those that are not the first of a run.
    const int taken = batch.longest_run > kLongestShortRun ? batch.longest_run - 1 : 1;
    const int most_runs = std::min(batch.sequences, 1 + (batch.tokens - batch.sequences) - taken);
    Launch(queue, {dim3(strips, op.shape.heads, most_runs), kStripThreads},
           RecurrencePrefill<Rule, Quads>, op, factors);
    if (batch.tokens == int64_t{batch.sequences} * batch.longest_run) return;
  }
  Launch(queue, {dim3(strips, op.shape.heads, batch.sequences), kStripThreads},
         RecurrenceDecode<Rule, Quads>, op);
}

// Keys are padded to 128, which is what models have, or to the most.
template <RecurrenceRule Rule>
void LaunchRecurrence(const Queue& queue, const RecurrenceOp& op, TokenFactors* factors) {
  constexpr int kMostQuads = kMaxRecurrentKeySize / 4 / kKeyLanes;
  if (op.shape.key_size <= kMaxRecurrentKeySize / 2) {
    LaunchRecurrence<Rule, kMostQuads / 2>(queue, op, factors);
  } else {
    LaunchRecurrence<Rule, kMostQuads>(queue, op, factors);
  }
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const RecurrenceOp& op, ScratchSizes& sizes) {
  sizes.Need(kTokenFactors, int64_t{op.batch.tokens} * op.shape.heads);
}

template <>
void Run(Device& device, const RecurrenceOp& op) {
  device.Enqueue(op.batch.tokens, "advancing a recurrence", [&](const Queue& queue) {
    TokenFactors* factors = device.scratch[kTokenFactors].data();
    if (op.rule == RecurrenceRule::kDelta) {
      LaunchRecurrence<RecurrenceRule::kDelta>(queue, op, factors);
    } else {
      LaunchRecurrence<RecurrenceRule::kMamba2>(queue, op, factors);
    }
  });
}

}  // namespace bitsift::gpu
