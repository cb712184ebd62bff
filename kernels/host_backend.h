#pragma once

#include "kernels/backend.h"

namespace bitsift {

// Zeroed pages that take no memory until they are touched.
absl::StatusOr<Buffer> AllocateHostPages(int64_t bytes);

// What the back ends that compute on the calling thread share: their device memory is the host's,
// and work is done by the time that it is queued.
class HostBackend : public Backend {
 public:
  MemoryInfo memory() const final;
  absl::StatusOr<Buffer> Allocate(int64_t bytes) final { return AllocateHostPages(bytes); }
  absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) final { return AllocateHostPages(bytes); }
  void Upload(void* device, const void* host, int64_t bytes) final;
  void Download(void* host, const void* device, int64_t bytes) final;
  void RecordTokens(const RecordTokensOp& op) final;
  Fence Mark() final { return 0; }
  absl::Status Wait(Fence /*fence*/) final { return absl::OkStatus(); }
};

// Where a position of a sequence lives, counted in tokens from the start of page 0.
inline int64_t SlotOf(const Batch& batch, int sequence, int position) {
  const int64_t page = batch.pages[batch.page_starts[sequence] + position / kPageTokens];
  return page * kPageTokens + position % kPageTokens;
}

}  // namespace bitsift
