// Finds a logit by its rank, or by the mass above it, with a block for a row and no sort.
#pragma once

#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu::selection {

inline constexpr int kThreads = kWarpSize * kWarpSize;  // a warp for each lane
inline constexpr int kDigitBits = 8;
inline constexpr int kDigits = 1 << kDigitBits;

// A count, or a probability in units of 2^-40 of the best token's.
using Mass = unsigned long long;

__device__ inline float LogitOf(uint32_t rank) {
  return __uint_as_float(rank ^ (~static_cast<int32_t>(rank) >> 31 | 0x80000000));
}

struct Row {
  const float* logits;
  int size;

  // Calls visit(id, logit) for the ids from `first` to `end`, `Stride` apart. Loads are issued in
  // batches, as one block has few threads to hide their latency with.
  template <int Stride, typename Visitor>
  __device__ void Visit(int first, int end, Visitor visit) const {
    constexpr int kBatch = 8;
    int id = first;
#pragma unroll 1
    for (; id + (kBatch - 1) * Stride < end; id += kBatch * Stride) {
      const float* first_logit = logits + id;
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = first_logit[i * Stride];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(id + i * Stride, batch[i]);
    }
#pragma unroll 1
    for (; id < end; id += Stride) visit(id, logits[id]);
  }

  // The same for this thread's share of the row.
  template <typename Visitor>
  __device__ void ForEach(Visitor visit) const {
    Visit<kThreads>(threadIdx.x, size, visit);
  }
};

// Where a running sum over the lanes first exceeds a goal.
struct Crossing {
  int lane;
  Mass before;  // the sum of the lanes before it
};

// The whole warp calls it. The goal must be less than the sum of all lanes.
__device__ inline Crossing FindCrossing(Mass own, Mass goal) {
  Mass running = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (threadIdx.x % kWarpSize >= distance) running += earlier;
  }
  const int lane = __ffs(__ballot_sync(kAllLanes, running > goal)) - 1;
  return {lane, __shfl_sync(kAllLanes, running - own, lane)};
}

// The mass of each value of a digit. Logits crowd into a few values, so lanes add to separate
// copies; and in two halves, since shared memory has no 64-bit atomic addition of its own.
class Histogram {
 public:
  __device__ void Clear() {
    for (int i = threadIdx.x; i < kDigits * kCopies; i += kThreads) low_[i] = high_[i] = 0;
    __syncthreads();
  }

  __device__ void Add(int digit, Mass mass) {
    const int index = digit * kCopies + threadIdx.x % kCopies;
    const auto low = static_cast<uint32_t>(mass);
    const bool carry = low != 0 && atomicAdd(&low_[index], low) + low < low;
    if (const uint32_t high = (mass >> 32) + carry; high != 0) atomicAdd(&high_[index], high);
  }

  __device__ void Close() {
    __syncthreads();
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
      Mass mass = 0;
      for (int i = 0; i < kCopies; ++i) {
        const int index = digit * kCopies + (i + digit / 2) % kCopies;  // each lane in its own bank
        mass += Mass{high_[index]} << 32 | low_[index];
      }
      descending_[kDigits - 1 - digit] = mass;
    }
    __syncthreads();
  }

  __device__ Mass Total() const { return WarpReduce(LaneMass(), Sum()); }

  // Going down from the highest digit, the one at which the mass exceeds `goal`. Takes the mass of
  // the digits above it off `goal`.
  __device__ int Find(Mass& goal) const {
    const int lane = threadIdx.x % kWarpSize;
    const Crossing coarse = FindCrossing(LaneMass(), goal);
    const int first = coarse.lane * kLaneDigits;
    const Crossing fine =
        FindCrossing(lane < kLaneDigits ? descending_[first + lane] : 0, goal - coarse.before);
    goal -= coarse.before + fine.before;
    return kDigits - 1 - first - fine.lane;
  }

 private:
  static constexpr int kCopies = 16;
  static constexpr int kLaneDigits = kDigits / kWarpSize;

  __device__ Mass LaneMass() const {
    const int lane = threadIdx.x % kWarpSize;
    Mass mass = 0;
    for (int i = 0; i < kLaneDigits; ++i) {
      mass += descending_[lane * kLaneDigits + (i + lane / 2) % kLaneDigits];
    }
    return mass;
  }

  uint32_t low_[kDigits * kCopies];
  uint32_t high_[kDigits * kCopies];
  Mass descending_[kDigits];
};

// The highest logit such that the logits from it up have a mass of needed(total mass), which is
// from 1 to that total.
template <typename Measure, typename Needed>
__device__ float SelectLogit(Row row, Histogram& histogram, Measure measure, Needed needed) {
  uint32_t rank = 0;
  uint32_t known_bits = 0;
  Mass goal = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    histogram.Clear();
    row.ForEach([&](int, float logit) {
      const uint32_t own = RankOf(logit);
      if ((own & known_bits) == rank) histogram.Add(own >> shift & (kDigits - 1), measure(logit));
    });
    histogram.Close();
    if (known_bits == 0) goal = needed(histogram.Total()) - 1;
    rank |= static_cast<uint32_t>(histogram.Find(goal)) << shift;
    known_bits |= uint32_t{kDigits - 1} << shift;
  }
  return LogitOf(rank);
}

}  // namespace bitsift::gpu::selection
