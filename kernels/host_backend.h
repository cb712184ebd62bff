#pragma once

#include "kernels/backend.h"

namespace bitsift {

// Zeroed pages that take no memory until they are touched.
absl::StatusOr<Buffer> AllocateHostPages(int64_t bytes);

MemoryInfo HostMemory();

// What the back ends that compute on the calling thread share: their device memory is the host's,
// and work is done by the time that it is queued.
class HostBackend : public Backend {
 public:
  MemoryInfo memory() const final { return HostMemory(); }
  absl::StatusOr<Buffer> Allocate(int64_t bytes) final { return AllocateHostPages(bytes); }
  absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) final { return AllocateHostPages(bytes); }
  void Upload(void* device, const void* host, int64_t bytes) override;
  void Download(void* host, const void* device, int64_t bytes) final;
  absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers, int64_t bytes) final;
  Fence Mark() final { return 0; }
  absl::Status Wait(Fence /*fence*/) final { return absl::OkStatus(); }
};

// Whether item `index` is among the first `coarse_count`.
inline Precision PrecisionOf(int64_t index, int coarse_count) {
  return index < coarse_count ? Precision::kCoarse : Precision::kFull;
}

inline bool IsSlice(const Weights& stack, int32_t index) {
  return index >= 0 && index < stack.slices();
}

// Adds the indexes that name no slice to the operation's count.
void CountRejected(const DequantizeOp& op);

// Rounds values to the operation's type, and writes them from element `first` of its output on.
void StoreDequantized(const DequantizeOp& op, int64_t first, std::span<const float> values);

// Where a position of a sequence lives, counted in tokens from the start of page 0.
inline int64_t SlotOf(const Batch& batch, int sequence, int position) {
  const int64_t page = batch.pages[batch.page_starts[sequence] + position / kPageTokens];
  return page * kPageTokens + position % kPageTokens;
}

}  // namespace bitsift
