#pragma once

#include <map>
#include <memory>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/gpu.h"

namespace bitsift::gpu {

// Backend::Repeat, as CUDA graphs.
class Graphs {
 public:
  // The first time for a key, `work` is called, and what it queues is captured.
  absl::Status Launch(const Queue& queue, uint64_t key, absl::FunctionRef<void()> work);

 private:
  struct Destroy {
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };
  using Graph = std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, Destroy>;

  static absl::StatusOr<Graph> Capture(const Queue& queue, absl::FunctionRef<void()> work);

  std::map<uint64_t, Graph> graphs_;
};

}  // namespace bitsift::gpu
