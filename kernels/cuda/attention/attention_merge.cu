// The last step of split-KV. A tile has a block for each of its parts, and they share out its sums.

#include <algorithm>

#include "kernels/cuda/attention/split_kv.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kMergeWarps = 8;
constexpr int kMergeThreads = kMergeWarps * kWarpSize;

template <bool Narrow>
__global__ __launch_bounds__(kMergeThreads) void MergeSplitKv(
    const __grid_constant__ WorkList list) {
  const WorkItem& item = FindWork(list);
  if (item.parts <= 1) return LeaveWithoutWork();
  AwaitEarlierKernels();
  const int first = item.part * kMergeThreads + threadIdx.y * kWarpSize + threadIdx.x;
  MergeTile<kFixedParts, Narrow>(list, item, {0, item.parts, 1}, first, item.parts * kMergeThreads,
                                 [&](int index, int quad, const PartialQuad& whole) {
                                   FinishQuad(list, item, index, quad, whole);
                                 });
}

}  // namespace

void LaunchMergeSplitKv(const Queue& queue, const WorkList& list) {
  const int items = std::min(list.most_split_items, list.most_items);
  if (items == 0) return;
  Launch(queue, {dim3(items * list.kv_heads), dim3(kWarpSize, kMergeWarps)},
         list.partials.narrow ? MergeSplitKv<true> : MergeSplitKv<false>, list);
}

}  // namespace bitsift::gpu
