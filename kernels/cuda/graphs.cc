#include "kernels/cuda/graphs.h"

#include "base/status.h"

namespace bitsift::gpu {

absl::StatusOr<Graphs::Graph> Graphs::Capture(const Queue& queue, absl::FunctionRef<void()> work) {
  // In this mode, what other threads ask of CUDA meanwhile does not spoil the capture.
  RETURN_IF_ERROR(CudaStatus(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeThreadLocal),
                             "capturing a step"));
  work();
  cudaGraph_t captured = nullptr;
  RETURN_IF_ERROR(CudaStatus(cudaStreamEndCapture(queue.stream, &captured), "capturing a step"));
  cudaGraphExec_t graph = nullptr;
  const cudaError_t error = cudaGraphInstantiate(&graph, captured, 0);
  cudaGraphDestroy(captured);
  RETURN_IF_ERROR(CudaStatus(error, "making a graph of a step"));
  return Graph(graph);
}

absl::Status Graphs::Launch(const Queue& queue, uint64_t key, absl::FunctionRef<void()> work) {
  Graph& graph = graphs_[key];
  if (graph == nullptr) {
    ASSIGN_OR_RETURN(graph, Capture(queue, work));
  }
  return CudaStatus(cudaGraphLaunch(graph.get(), queue.stream), "launching a step");
}

}  // namespace bitsift::gpu
