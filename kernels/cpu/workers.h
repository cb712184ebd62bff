#pragma once

#include "base/status.h"
#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"
#include "kernels/host_backend.h"

namespace bitsift::cpu {

// Handing work to another core takes about as long as a pass over this many floats.
inline constexpr int64_t kFloatsWorthAThread = 4096;

// The threads, the kernels that they run, and a row of scratch memory for each.
class Workers {
 public:
  Workers(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  absl::StatusOr<int64_t> ReserveRows(int64_t floats) {
    row_floats_ = RoundUp(floats, kScratchQuantum);
    const int64_t bytes = pool.threads() * row_floats_ * sizeof(float);
    ASSIGN_OR_RETURN(rows_, AllocateHostPages(bytes));
    return bytes;
  }

  float* Row(int thread) const { return As<float>(rows_) + thread * row_floats_; }

  // Calls body(item, thread) for each item, which is about as much work as a pass over `floats`.
  void ForEach(int64_t count, int64_t floats, const auto& body) {
    pool.ParallelFor(count, CeilDiv(kFloatsWorthAThread, floats),
                     [&](int64_t begin, int64_t end, int thread) {
                       for (int64_t i = begin; i < end; ++i) body(i, thread);
                     });
  }

  const Kernels& kernels;
  ThreadPool pool;

 private:
  Buffer rows_;
  int64_t row_floats_ = 0;
};

}  // namespace bitsift::cpu
