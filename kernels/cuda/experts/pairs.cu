// The kernels around the experts' GEMMs: grouping, the cache, and the final sum.

#include <algorithm>

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/experts/experts.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int32_t kNone = ExpertCache::kNone;

using Key = unsigned long long;

// The slot that was used longest ago, or kNone if this operation uses them all.
__device__ int OldestSlot(const ExpertCache& cache, uint64_t now) {
  // There are at most 2^20 experts in a model, which leaves 44 bits for an age.
  constexpr int kSlotBits = 20;
  Key oldest = 0;
  for (int slot = threadIdx.x; slot < cache.slots; slot += kThreads) {
    oldest = max(oldest, Key{now - cache.last_uses[slot]} << kSlotBits | slot);
  }
  oldest = BlockReduce(oldest, Max());
  return oldest >> kSlotBits == 0 ? kNone : static_cast<int>(oldest % (1 << kSlotBits));
}

// Finds a slot for as many of the visited experts as it can, and lists those that must be copied.
__device__ void AssignSlots(const ExpertLayer& layer, const int* counts) {
  __shared__ int32_t missed[kMaxExperts];
  __shared__ int misses;
  const ExpertCache& cache = layer.cache;
  int32_t* slots = cache.slots_of + layer.first_expert;
  const uint64_t now = *cache.clock + 1;
  if (threadIdx.x == 0) misses = 0;
  __syncthreads();
  for (int expert = threadIdx.x; expert < layer.experts(); expert += kThreads) {
    cache.fills[expert].expert = kNone;
    if (counts[expert] == 0) continue;
    if (slots[expert] != kNone) {
      cache.last_uses[slots[expert]] = now;
    } else {
      missed[atomicAdd(&misses, 1)] = expert;
    }
  }
  if (threadIdx.x == 0) *cache.clock = now;
  __syncthreads();

  for (int miss = 0; miss < misses; ++miss) {
    const int slot = OldestSlot(cache, now);
    if (slot == kNone) break;
    if (threadIdx.x == 0) {
      if (cache.owners[slot] != kNone) cache.slots_of[cache.owners[slot]] = kNone;
      cache.owners[slot] = layer.first_expert + missed[miss];
      cache.last_uses[slot] = now;
      slots[missed[miss]] = slot;
      cache.fills[miss] = {missed[miss], slot};
    }
    __syncthreads();
  }
}

__device__ std::byte* CachedSlice(const ExpertLayer& layer, int slot, int stack) {
  std::byte* slice = layer.cache.memory + slot * layer.cache.slot_bytes;
  for (int i = 0; i < stack; ++i) slice += layer.stacks[i].slice_bytes;
  return slice;
}

// How far an expert's slice is from the start of its stack. One with no slot is read in place.
__device__ int64_t SliceOffset(const ExpertLayer& layer, int expert, int stack) {
  const int slot =
      layer.cache.slots > 0 ? layer.cache.slots_of[layer.first_expert + expert] : kNone;
  if (slot == kNone) return expert * layer.stacks[stack].slice_bytes;
  return reinterpret_cast<intptr_t>(CachedSlice(layer, slot, stack)) -
         reinterpret_cast<intptr_t>(layer.stacks[stack].codes);
}

// One block. Experts, and each one's pairs, come out in any order, on which no result depends.
__global__ void SortPairs(Routes routes, int tokens, const __grid_constant__ ExpertLayer layer,
                          TokenExpertPairs pairs) {
  __shared__ int counts[kMaxExperts];
  __shared__ int next_places[kMaxExperts];
  __shared__ int pairs_taken;
  __shared__ int passes_taken;
  if (threadIdx.x == 0) pairs_taken = passes_taken = 0;
  const int total = tokens * routes.choices;
  for (int expert = threadIdx.x; expert < layer.experts(); expert += kThreads) counts[expert] = 0;
  for (int i = threadIdx.x; i < pairs.lists * pairs.most_passes; i += kThreads)
    pairs.passes[i].tokens = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += kThreads) atomicAdd(&counts[routes.experts[i]], 1);
  __syncthreads();
  if (layer.cache.slots > 0) AssignSlots(layer, counts);

  for (int expert = threadIdx.x; expert < layer.experts(); expert += kThreads) {
    if (counts[expert] == 0) continue;
    const int count = counts[expert];
    const int first = atomicAdd(&pairs_taken, count);
    int pass = atomicAdd(&passes_taken, (count + pairs.pass_tokens - 1) / pairs.pass_tokens);
    next_places[expert] = first;
    const int64_t gate = SliceOffset(layer, expert, 0);
    const int64_t up = SliceOffset(layer, expert, 1);
    const int64_t down = SliceOffset(layer, expert, 2);
    const int input_bias = expert * (layer.stacks[0].rows + layer.stacks[1].rows);
    const int output_bias = expert * layer.stacks[2].rows;
#pragma unroll 1
    for (int done = 0; done < count; done += pairs.pass_tokens, ++pass) {
      const int size = min(pairs.pass_tokens, count - done);
      pairs.List(kGatePasses)[pass] = {first + done, size, input_bias, {gate, up}};
      pairs.List(kDownPasses)[pass] = {first + done, size, output_bias, {down}};
      if (pairs.lists > kUpPasses)
        pairs.List(kUpPasses)[pass] = {first + done, size, input_bias, {up}};
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += kThreads) {
    const int place = atomicAdd(&next_places[routes.experts[i]], 1);
    pairs.places[i] = place;
    pairs.tokens[place] = i / routes.choices;
  }
}

// The grid is [shares of a slice][fills][stacks].
__global__ void FillSlots(const __grid_constant__ ExpertLayer layer) {
  const auto [expert, slot] = layer.cache.fills[blockIdx.y];
  if (expert == kNone) return;
  const PackedMatrix& stack = layer.stacks[blockIdx.z];
  const uint4* from = stack.Moved(expert * stack.slice_bytes).codes;
  auto* to = reinterpret_cast<uint4*>(CachedSlice(layer, slot, blockIdx.z));
#pragma unroll 4
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < stack.slice_bytes / sizeof(uint4);
       i += gridDim.x * kThreads) {
    to[i] = __ldg(from + i);
  }
}

// The grid is [tokens][columns].
template <bool Accumulate>
__global__ void CombinePairs(Routes routes, const int32_t* places, const float* outputs, int width,
                             float* sums) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= width) return;
  float& sum = sums[int64_t{blockIdx.x} * width + column];
  float total = Accumulate ? sum : 0;
  for (int i = blockIdx.x * routes.choices; i < (blockIdx.x + 1) * routes.choices; ++i) {
    total += routes.weights[i] * outputs[int64_t{places[i]} * width + column];
  }
  sum = total;
}

}  // namespace

void LaunchSortPairs(const Queue& queue, const ExpertsOp& op, const ExpertLayer& layer,
                     const TokenExpertPairs& pairs) {
  SortPairs<<<1, kThreads, 0, queue.stream>>>(op.routes, op.tokens, layer, pairs);
  if (layer.cache.slots == 0) return;
  // So many blocks keep about a megabyte in flight, which covers the latency of the bus.
  constexpr int64_t kMostShares = 24;
  const dim3 grid(
      std::min(kMostShares, CeilDiv(layer.stacks[0].slice_bytes, 4 * kThreads * sizeof(uint4))),
      std::min({op.tokens * op.routes.choices, layer.experts(), layer.cache.slots}), kExpertStacks);
  FillSlots<<<grid, kThreads, 0, queue.stream>>>(layer);
}

void LaunchCombinePairs(const Queue& queue, const ExpertsOp& op, const TokenExpertPairs& pairs,
                        const float* outputs) {
  const int width = op.weights.down->rows();
  const auto kernel = op.accumulate ? CombinePairs<true> : CombinePairs<false>;
  kernel<<<dim3(op.tokens, CeilDiv(width, kThreads)), kThreads, 0, queue.stream>>>(
      op.routes, pairs.places, outputs, width, op.output);
}

}  // namespace bitsift::gpu
