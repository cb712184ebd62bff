// Sorts an operation's token-expert pairs by expert, in one block.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/experts/experts.h"

namespace bitsift::gpu::sorting {

inline constexpr int kThreads = 256;
inline constexpr int32_t kNone = ExpertCache::kNone;

using Key = unsigned long long;

struct Shared {
  int counts[kMaxExperts];
  int next_places[kMaxExperts];
  int32_t missed[kMaxExperts];
  int misses;
  int of_warps[2][kThreads / kWarpSize];
};

// The slot that was used longest ago, or kNone if this operation uses them all.
__device__ inline int OldestSlot(const ExpertCache& cache, uint64_t now) {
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
__device__ inline void AssignSlots(const ExpertLayer& layer, Shared& shared) {
  auto& [counts, next_places, missed, misses, of_warps] = shared;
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

__device__ inline std::byte* CachedSlice(const ExpertLayer& layer, int slot, int stack) {
  std::byte* slice = layer.cache.memory + slot * layer.cache.slot_bytes;
  for (int i = 0; i < stack; ++i) slice += layer.stacks[i].slice_bytes;
  return slice;
}

// How far an expert's slice is from the start of its stack. One with no slot is read in place.
__device__ inline int64_t SliceOffset(const ExpertLayer& layer, int expert, int stack) {
  const int slot =
      layer.cache.slots > 0 ? layer.cache.slots_of[layer.first_expert + expert] : kNone;
  if (slot == kNone) return expert * layer.stacks[stack].slice_bytes;
  return reinterpret_cast<intptr_t>(CachedSlice(layer, slot, stack)) -
         reinterpret_cast<intptr_t>(layer.stacks[stack].codes);
}

// The sum of the values of the block's threads before this one.
__device__ inline int SumBefore(int own, int (&of_warps)[kThreads / kWarpSize]) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  int running = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarpSize - 1) of_warps[warp] = running;
  __syncthreads();
  return running - own + __reduce_add_sync(kAllLanes, lane < warp ? of_warps[lane] : 0);
}

// An expert's `count` pairs from `first` on take so many passes.
__device__ inline int PassesOf(const TokenExpertPairs& pairs, int first, int count) {
  return ((first & (pairs.alignment - 1)) + count + pairs.pass_tokens - 1) / pairs.pass_tokens;
}

// Writes those passes, from number `pass` on, and returns the number after them.
__device__ inline int ListPasses(const Dispatch& dispatch, int expert, int first, int count,
                                 int pass) {
  const ExpertLayer& layer = dispatch.layer;
  const TokenExpertPairs& pairs = dispatch.pairs;
  const int64_t gate = SliceOffset(layer, expert, 0);
  const int64_t up = SliceOffset(layer, expert, 1);
  const int64_t down = SliceOffset(layer, expert, 2);
  const int input_bias = expert * (layer.stacks[0].rows + layer.stacks[1].rows);
  const int output_bias = expert * layer.stacks[2].rows;
#pragma unroll 1
  for (const int end = first + count; first < end; ++pass) {
    const int size = min(pairs.pass_tokens - (first & (pairs.alignment - 1)), end - first);
    pairs.List(kGatePasses)[pass] = {first, size, input_bias, {gate, up}};
    pairs.List(kDownPasses)[pass] = {first, size, output_bias, {down}};
    if (pairs.lists > kUpPasses) pairs.List(kUpPasses)[pass] = {first, size, input_bias, {up}};
    first += size;
  }
  return pass;
}

// Experts come out in their own order, which is that of the sum of their results. Each one's pairs
// come out in any order, on which no result depends.
__device__ inline void SortPairs(const Dispatch& dispatch, Shared& shared) {
  const ExpertLayer& layer = dispatch.layer;
  const TokenExpertPairs& pairs = dispatch.pairs;
  const Routes& routes = dispatch.routes;
  const int total = dispatch.tokens * routes.choices;
  for (int expert = threadIdx.x; expert < layer.experts(); expert += kThreads)
    shared.counts[expert] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += kThreads)
    atomicAdd(&shared.counts[routes.experts[i]], 1);
  __syncthreads();
  if (layer.cache.slots > 0) AssignSlots(layer, shared);

  // A thread has a run of neighbouring experts.
  const int run = (layer.experts() + kThreads - 1) / kThreads;
  const auto for_each_visited = [&](int first, auto visit) {
#pragma unroll 1
    for (int expert = threadIdx.x * run; expert < min((threadIdx.x + 1) * run, layer.experts());
         ++expert) {
      const int count = shared.counts[expert];
      if (count > 0) visit(expert, first, count);
      first += count;
    }
    return first;
  };
  const int first_pair = SumBefore(for_each_visited(0, [](int, int, int) {}), shared.of_warps[0]);
  int passes = 0;
  for_each_visited(first_pair,
                   [&](int, int first, int count) { passes += PassesOf(pairs, first, count); });
  int pass = SumBefore(passes, shared.of_warps[1]);
  for_each_visited(first_pair, [&](int expert, int first, int count) {
    shared.next_places[expert] = first;
    pass = ListPasses(dispatch, expert, first, count, pass);
  });
  if (threadIdx.x == kThreads - 1) *pairs.used_passes = pass;
  __syncthreads();

  for (int i = threadIdx.x; i < total; i += kThreads) {
    const int place = atomicAdd(&shared.next_places[routes.experts[i]], 1);
    pairs.places[i] = place;
    pairs.tokens[place] = i / routes.choices;
    pairs.weights[place] = routes.weights[i];
  }
}

}  // namespace bitsift::gpu::sorting
