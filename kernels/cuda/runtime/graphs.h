#pragma once

#include <map>
#include <memory>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// Backend::Repeat, as CUDA graphs.
class Graphs {
 public:
  bool Knows(uint64_t key) const { return graphs_.contains(key); }

  // Makes a graph of what `work` queues, and gives it all its device memory. Nothing runs.
  absl::Status Capture(const Queue& queue, uint64_t key, absl::FunctionRef<void()> work);

  // False if the key's graph could not be made or launched. Nothing has been queued then.
  bool Launch(const Queue& queue, uint64_t key) const;

 private:
  struct Destroy {
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };
  using Graph = std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, Destroy>;

  std::map<uint64_t, Graph> graphs_;  // null where the capture failed
};

}  // namespace bitsift::gpu
