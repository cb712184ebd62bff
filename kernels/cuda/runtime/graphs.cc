#include "kernels/cuda/runtime/graphs.h"

#include "base/status.h"

namespace bitsift::gpu {

absl::Status Graphs::Capture(const Queue& queue, uint64_t key, absl::FunctionRef<void()> work) {
  Graph& graph = graphs_[key];
  // In this mode, what other threads ask of CUDA meanwhile does not spoil the capture.
  RETURN_IF_ERROR(CudaStatus(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeThreadLocal),
                             "capturing a step"));
  work();
  cudaGraph_t captured = nullptr;
  RETURN_IF_ERROR(CudaStatus(cudaStreamEndCapture(queue.stream, &captured), "capturing a step"));
  cudaGraphExec_t instance = nullptr;
  const cudaError_t error = cudaGraphInstantiate(&instance, captured, 0);
  cudaGraphDestroy(captured);
  RETURN_IF_ERROR(CudaStatus(error, "making a graph of a step"));
  graph.reset(instance);
  return CudaStatus(cudaGraphUpload(instance, queue.stream), "uploading the graph of a step");
}

bool Graphs::Launch(const Queue& queue, uint64_t key) const {
  const Graph& graph = graphs_.at(key);
  return graph != nullptr &&
         CudaStatus(cudaGraphLaunch(graph.get(), queue.stream), "launching a step").ok();
}

}  // namespace bitsift::gpu
