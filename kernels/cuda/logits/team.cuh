// The blocks that share a row of logits, and meet between their passes over it.
//
// A row is cut into slices, each of which a warp holds in registers, and the slices into one share
// for each block. CUDA does not promise that a launch's blocks run at once, so shares go by ticket,
// and a block waits without limit only when every ticket is held by a block that has started.
#pragma once

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/logits/patience.h"

namespace bitsift::gpu::sampling {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kBlocksForAMultiprocessor = 4;
inline constexpr int kLaneLogits = 8;
inline constexpr int kSliceLogits = kLaneLogits * kWarpSize;
inline constexpr int kMaxShares = 128;
// A larger batch takes several launches. These rows fill a GPU, and they bound the scratch memory.
inline constexpr int kLaunchRows = 64;

// Each row's are in a cache line of their own, since waiting blocks poll them.
struct alignas(128) TeamCounters {
  unsigned tickets;
  unsigned arrivals;  // of shares, over all meetings so far
  unsigned departures;
};

inline constexpr ScratchArray<TeamCounters> kTeamCounters{{"counters of sampling", true}};

// The teams of a launch, whose grid is [shares][rows].
struct Teams {
  TeamCounters* counters;  // [rows]
  int first_row;           // of the operation
  int slices;              // in a row
  int share_slices;
  int patience;
};

// A range of slices.
struct Share {
  int first;
  int end;
};

// Calls visit(slice) for this warp's slices of a share.
template <typename Visitor>
__device__ void ForEachSliceOf(Share share, Visitor visit) {
#pragma unroll 1
  for (int slice = share.first + threadIdx.x / kWarpSize; slice < share.end; slice += kWarps)
    visit(slice);
}

// A block's view of its team. All the block's threads make every call.
class Team {
 public:
  __device__ explicit Team(const Teams& teams)
      : teams_(teams), counters_(teams.counters[blockIdx.y]) {
    if (threadIdx.x == 0) tickets()[0] = atomicAdd(&counters_.tickets, 1);
    __syncthreads();
  }

  // Whether the block has a share. One that starts after the others gave up on it has none.
  __device__ bool is_member() const { return tickets()[0] < gridDim.x; }
  __device__ bool is_leader() const { return tickets()[0] == 0; }

  // Makes the first pass, by calling visit(share) for each share that falls to the block. If the
  // team `meets`, a member returns once all shares are done, and may go on to further passes.
  template <typename Visitor>
  __device__ void Start(bool meets, Visitor visit) {
    while (tickets()[shares_] < gridDim.x) {
      visit(ShareOf(shares_++));
      if (!meets) return;
      __syncthreads();
      if (threadIdx.x == 0) tickets()[shares_] = ArriveOrTakeTicket();
      __syncthreads();
    }
  }

  // A further pass: calls visit(slice) for this warp's slices.
  template <typename Visitor>
  __device__ void ForEachSlice(Visitor visit) const {
#pragma unroll 1
    for (int i = 0; i < shares_; ++i) ForEachSliceOf(ShareOf(i), visit);
  }

  // Returns once all members have called it, with their earlier writes visible.
  __device__ void Meet() {
    ++meetings_;
    __syncthreads();
    if (threadIdx.x == 0) {
      Arrive(shares_);
      AwaitArrivals();
    }
    __syncthreads();
  }

  // Every block ends with this, member or not. The last one sees the writes of all.
  __device__ bool LeavesLast() const {
    if (!ArrivesLast(&counters_.departures, gridDim.x)) return false;
    if (threadIdx.x == 0) counters_.tickets = counters_.arrivals = 0;
    return true;
  }

 private:
  // The block's tickets, of which the first `shares_` are for a share.
  __device__ static unsigned* tickets() {
    __shared__ unsigned tickets[kMaxShares + 1];
    return tickets;
  }

  __device__ Share ShareOf(int index) const {
    const int first = tickets()[index] * teams_.share_slices;
    return {first, min(first + teams_.share_slices, teams_.slices)};
  }

  // After a barrier, one thread's release covers the writes of its whole block.
  __device__ void Arrive(unsigned shares) const {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&counters_.arrivals), "r"(shares)
                 : "memory");
  }

  __device__ bool AllHaveArrived() const {
    return LoadAcquire(&counters_.arrivals) >= meetings_ * gridDim.x;
  }

  __device__ void AwaitArrivals() const {
    while (!AllHaveArrived()) continue;
  }

  // Returns the ticket of another share, or, once all shares are done, a ticket for none.
  __device__ unsigned ArriveOrTakeTicket() const {
    Arrive(1);
#pragma unroll 1
    for (int polls = shares_ == 1 ? teams_.patience : 0; polls > 0; --polls) {
      if (AllHaveArrived()) return gridDim.x;
    }
    const unsigned ticket = atomicAdd(&counters_.tickets, 1);
    if (ticket >= gridDim.x) AwaitArrivals();
    return ticket;
  }

  const Teams& teams_;
  TeamCounters& counters_;
  int shares_ = 0;
  unsigned meetings_ = 1;  // with the one that ends Start
};

constexpr int SlicesOf(int vocabulary) { return CeilDiv(vocabulary, kSliceLogits); }
constexpr int64_t LaunchRowsOf(int rows) { return std::min(rows, kLaunchRows); }

// Calls launch(grid, teams) for each run of rows. A grid is no larger than the device holds at
// once, so a large batch has small teams, and spends little on their meetings.
template <typename Launcher>
void ForEachLaunch(const Device& device, int rows, int vocabulary, int patience, Launcher launch) {
  const int slices = SlicesOf(vocabulary);
  const int resident = kBlocksForAMultiprocessor * device.queue.multiprocessors;
  for (int first = 0; first < rows; first += kLaunchRows) {
    const int count = LaunchRowsOf(rows - first);
    const int most_shares = std::clamp(resident / count, 1, kMaxShares);
    const int share_slices = RoundUp(CeilDiv(slices, most_shares), kWarps);
    launch(Grid{dim3(CeilDiv(slices, share_slices), count), kThreads},
           Teams{device.scratch[kTeamCounters].data(), first, slices, share_slices, patience});
  }
}

}  // namespace bitsift::gpu::sampling
