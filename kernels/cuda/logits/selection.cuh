// Radix selection by a team: finds a logit by the count or the probability above it, with no sort.
//
// Masses are integers, so the order of the additions cannot change a result.
#pragma once

#include "kernels/cuda/logits/slices.cuh"

namespace bitsift::gpu::sampling {

// A count, or a probability in units of 2^-40 of the best token's.
using Mass = unsigned long long;

// Three digits cover a rank.
inline constexpr int kDigitBits = 11;
inline constexpr int kBins = 1 << kDigitBits;
inline constexpr int kThreadBins = kBins / kThreads;

// While a pass adds to one histogram, a slow block may still be reading the one before, and the
// leader clears the one after.
struct alignas(16) TeamHistograms {
  static constexpr int kCount = 3;

  // A thread has a run of neighbouring bins. Runs are interleaved, so that accesses are coalesced.
  __device__ static unsigned PlaceOf(unsigned bin) {
    return bin % kThreadBins * kThreads + bin / kThreadBins;
  }

  Mass bins[kCount][kBins];
};

inline constexpr ScratchArray<TeamHistograms> kHistograms{{"histograms of logits"}};  // [rows]

inline void PlanSelection(int rows, int vocabulary, ScratchSizes& sizes) {
  PlanTeams(rows, vocabulary, sizes);
  sizes.Need(kHistograms, LaunchRowsOf(rows));
}

// Shared memory for counting, which a kernel's stages use in turn.
struct alignas(16) BlockCounters {
  static constexpr int kCount = 2 * kBins;

  // The whole block calls it.
  __device__ void Clear() {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount / 4; i += kThreads)
      reinterpret_cast<uint4*>(words)[i + threadIdx.x] = {};
    __syncthreads();
  }

  uint32_t words[kCount];
};

// The item at which a running sum first exceeds a goal.
struct Crossing {
  int index;
  Mass mass;  // of the item
  Mass rest;  // of the goal, after the items before
};

// Over mass_of(0) to mass_of(count - 1), with a goal of goal_of(their sum), which must be less than
// that sum. The whole block calls it.
template <typename MassOf, typename GoalOf>
__device__ Crossing FindCrossing(int count, MassOf mass_of, GoalOf goal_of) {
  __shared__ Mass of_warps[kWarps];
  __shared__ Crossing crossing;
  const int items = (count + kThreads - 1) / kThreads;
  const int first = threadIdx.x % kThreads * items;  // bounded, so a constant count needs no test
  Mass own = 0;
#pragma unroll 8
  for (int i = 0; i < items; ++i) own += first + i < count ? mass_of(first + i) : 0;

  const unsigned lane = threadIdx.x % kWarpSize;
  Mass running = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = running;
  __syncthreads();
  Mass before = running - own;
  Mass total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    total += of_warps[warp];
    if (warp < threadIdx.x / kWarpSize) before += of_warps[warp];
  }

  // The difference wraps in the threads past the crossing, so only one thread enters.
  if (Mass rest = goal_of(total) - before; rest < own) {
    int index = first;
#pragma unroll 1
    while (rest >= mass_of(index)) rest -= mass_of(index++);
    crossing = {index, mass_of(index), rest};
  }
  __syncthreads();
  return crossing;
}

// Ranks from `low` to `high`, both included.
struct RankRange {
  uint32_t low;
  uint32_t high;
};

// All the threads of a team's members make the same calls.
class Selector {
 public:
  // If the team may select, each of its blocks must make this before Team::Start.
  __device__ Selector(Team& team, TeamHistograms* all, BlockCounters& counters, bool may_select)
      : team_(team), histograms_(all[blockIdx.y]), counters_(counters) {
    if (may_select) ClearTeamHistogram(0);
  }

  // Keeps the fewest best logits in `range` whose measures add up to needed(the sum over the
  // range), which is from 1 to that sum, and all that equal the last. Returns a rank that only
  // these reach. A higher logit must not measure less.
  template <typename Logits, typename Measure, typename Needed>
  __device__ uint32_t Select(const Logits& row, RankRange range, Measure measure, Needed needed) {
    Mass goal = 0;
#pragma unroll 1
    for (bool is_first = true; range.low < range.high; is_first = false) {
      const int shift = max(32 - __clz(range.high - range.low) - kDigitBits, 0);
      CountInBlock(row, range, shift, measure);
      const Mass* bins = AddUpBlocks();
      const Crossing bin = FindCrossing(
          kBins, [&](int i) { return bins[TeamHistograms::PlaceOf(i)]; },
          [&](Mass total) { return is_first ? needed(total) - 1 : goal; });
      goal = bin.rest;
      range.high -= static_cast<uint32_t>(bin.index) << shift;
      range.low = range.high - min(range.high - range.low, (1U << shift) - 1);
      // If the bin cannot spare its lightest possible logit, all of it is kept. The best logits lie
      // far apart, so this usually saves a pass or two.
      if (bin.mass - bin.rest <= measure(LogitOf(range.low))) break;
    }
    return range.low;
  }

  // For top-k: `count` must be at most the row's size.
  template <typename Logits>
  __device__ uint32_t SelectBest(const Logits& row, RankRange range, int count) {
    return Select(
        row, range, [](float) { return Mass{1}; }, [&](Mass) { return static_cast<Mass>(count); });
  }

 private:
  // Bin 0 has the highest ranks. Shared memory has no 64-bit atomic addition of its own, so a bin
  // is two words, kBins apart.
  template <typename Logits, typename Measure>
  __device__ void CountInBlock(const Logits& row, RankRange range, int shift, Measure measure) {
    counters_.Clear();
    team_.ForEachSlice([&](int index) {
      const Slice slice = row.Load(index);
      if (slice.LaneRank() < range.low) return;
#pragma unroll
      for (const float logit : slice.logits) {
        const uint32_t depth = range.high - RankOf(logit);
        if (depth > range.high - range.low) continue;
        uint32_t* bin = &counters_.words[depth >> shift];
        const Mass mass = measure(logit);
        const auto low = static_cast<uint32_t>(mass);
        const uint32_t high = (mass >> 32) + (atomicAdd(bin, low) + low < low ? 1 : 0);
        if (high != 0) atomicAdd(bin + kBins, high);
      }
    });
    __syncthreads();
  }

  // Returns the team's histogram.
  __device__ const Mass* AddUpBlocks() {
    Mass* bins = histograms_.bins[turn_];
#pragma unroll
    for (int first = 0; first < kThreadBins; first += 4) {
      const unsigned bin = threadIdx.x * kThreadBins + first;
      const uint4 low = *reinterpret_cast<const uint4*>(&counters_.words[bin]);
      const uint4 high = *reinterpret_cast<const uint4*>(&counters_.words[bin + kBins]);
      const auto add = [&](int i, uint32_t low_word, Mass high_word) {
        if (const Mass mass = high_word << 32 | low_word; mass != 0)
          atomicAdd(&bins[TeamHistograms::PlaceOf(bin + i)], mass);
      };
      add(0, low.x, high.x);
      add(1, low.y, high.y);
      add(2, low.z, high.z);
      add(3, low.w, high.w);
    }
    turn_ = (turn_ + 1) % TeamHistograms::kCount;
    ClearTeamHistogram(turn_);
    team_.Meet();
    return bins;
  }

  __device__ void ClearTeamHistogram(int turn) {
    if (!team_.is_leader()) return;
    auto* pairs = reinterpret_cast<uint4*>(histograms_.bins[turn]);
#pragma unroll
    for (int i = 0; i < kBins / 2; i += kThreads) pairs[i + threadIdx.x] = {};
  }

  Team& team_;
  TeamHistograms& histograms_;
  BlockCounters& counters_;
  int turn_ = 0;
};

}  // namespace bitsift::gpu::sampling
