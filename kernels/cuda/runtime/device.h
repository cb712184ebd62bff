// What the GPU's operations run on.
#pragma once

#include "kernels/cuda/linear/gemm_plan.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/scratch.h"

namespace bitsift::gpu {

class CachedExperts;
class CublasLt;

struct Device {
  // The current device belongs to the thread, and threads may take turns with a back end.
  void Enter() const { cudaSetDevice(index); }

  // Calls launch(queue), unless `size` is 0 or earlier work has failed. `doing` is for errors.
  template <typename Launcher>
  void Enqueue(int64_t size, const char* doing, Launcher launch) {
    if (size == 0 || !status.ok()) return;
    Enter();
    launch(queue);
    status.Update(CudaStatus(cudaGetLastError(), doing));
    if (serial) status.Update(CudaStatus(cudaStreamSynchronize(queue.stream), doing));
  }

  int index = 0;
  Queue queue;
  absl::Status status;  // the first failure
  bool serial = false;  // as in GpuChecks
  Scratch scratch;
  GemmPlan plan;
  CublasLt* cublas = nullptr;  // if it was opened; queue.uses says whether it is in use now
  int64_t slice_bytes = 0;     // as in CudaOptions
  const CachedExperts* cached_experts = nullptr;
};

// Each operation specializes both of these, in the file that is named after its header in ops/, or
// the program does not link. Plan states the scratch memory that Run needs, with any of the fast
// paths. It reads only sizes, and must need no less for a larger operation.
template <typename T>
void Plan(const Device& device, const T& op, ScratchSizes& sizes);
template <typename T>
void Run(Device& device, const T& op);

}  // namespace bitsift::gpu
