#pragma once

#include <memory>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// A CUDA graph, ready to launch.
class Graph {
 public:
  // Makes the graph of what `work` queues, and gives it all its device memory. Nothing runs.
  absl::Status Capture(const Queue& queue, absl::FunctionRef<void()> work);

  // False if the graph could not be made or launched. Nothing has been queued then.
  bool Launch(const Queue& queue) const;

 private:
  struct Destroy {
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };

  std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, Destroy> instance_;
};

}  // namespace bitsift::gpu
