// Tunes the GEMMs of a step's operations on the GPU.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/runtime/device.h"
#include "kernels/cuda/runtime/tuner.h"

namespace bitsift::gpu {

// The tuner for this GPU, driver and build, with the options of `queue`.
Tuner OpenTuner(const Queue& queue, const cudaDeviceProp& properties);

// What tuning needs of the back end.
struct TuningHost {
  Device& device;
  Tuner& tuner;
  absl::FunctionRef<absl::Status(const Op&)> check;  // runs an operation, and checks its results
  absl::FunctionRef<absl::Status()> recover;         // from a failure
};

// Chooses a kernel for each GEMM of the first operation that the plan lacks. The later operations
// lend their weights, so that no timing finds its own in the L2 cache. The operation's output is as
// it was afterwards.
absl::Status TuneFirst(const TuningHost& host, std::span<const Op> ops);

}  // namespace bitsift::gpu
