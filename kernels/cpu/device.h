// What the CPU's operations run on. The files of this folder that are named after the headers of
// ops/ share each operation among the threads, and vector/ has the arithmetic.
#pragma once

#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"
#include "kernels/host_backend.h"
#include "kernels/scratch.h"

namespace bitsift::cpu {

// Handing work to another core takes about as long as a pass over this many floats.
inline constexpr int64_t kFloatsWorthAThread = 4096;

// The threads, the vector kernels that they run, and scratch memory.
class Device {
 public:
  Device(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  // Calls body(item, thread) for each item, which is about as much work as a pass over `floats`.
  void ForEach(int64_t count, int64_t floats, const auto& body) {
    pool.ParallelFor(count, CeilDiv(kFloatsWorthAThread, floats),
                     [&](int64_t begin, int64_t end, int thread) {
                       for (int64_t i = begin; i < end; ++i) body(i, thread);
                     });
  }

  // Each thread has a scratch row of its own. NeedRows asks for its length, and Row finds it.
  void NeedRows(int64_t floats, ScratchSizes& sizes) const {
    sizes.Need(kRows, pool.threads() * RoundUp(floats, kScratchQuantum));
  }
  float* Row(int thread) const {
    const std::span<float> rows = scratch[kRows];
    return rows.data() + thread * (rows.size() / pool.threads());
  }

  const Kernels kernels;
  ThreadPool pool;
  Scratch scratch;
  const LinearOp* next_gemm = nullptr;  // after the running operation, if that is known

 private:
  static constexpr ScratchArray<float> kRows{{"a row for each thread"}};
};

// Each operation specializes both of these, or the program does not link. Plan states the scratch
// memory that Run needs. It reads only sizes, and must need no less for a larger operation.
template <typename T>
void Plan(const Device& device, const T& op, ScratchSizes& sizes);
template <typename T>
void Run(Device& device, const T& op);

}  // namespace bitsift::cpu
