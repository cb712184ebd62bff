#include "kernels/cuda/runtime/graph.h"

#include "base/status.h"

namespace bitsift::gpu {

absl::Status Graph::Capture(const Queue& queue, absl::FunctionRef<void()> work) {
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
  instance_.reset(instance);
  return CudaStatus(cudaGraphUpload(instance, queue.stream), "uploading the graph of a step");
}

bool Graph::Launch(const Queue& queue) const {
  return instance_ != nullptr &&
         CudaStatus(cudaGraphLaunch(instance_.get(), queue.stream), "launching a step").ok();
}

}  // namespace bitsift::gpu
