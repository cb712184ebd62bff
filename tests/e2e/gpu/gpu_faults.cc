// A library for LD_PRELOAD that stands between the program and the CUDA runtime.
//
//   GPU_FAULTS   the faults to plant, of those named below, with commas between them
//   GPU_TRIGGER  if set, they are planted only once this file exists
//   GPU_TRACE    a file that gets a line for each kernel's first launch, capture, allocation,
//                timing and wait

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "kernels/cuda/linear/gemm.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a function's name
#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

using bitsift::AttentionOp;
using bitsift::RescoreOp;
using bitsift::gpu::Gemm;

bool IsPlanted(const std::string& fault) {
  const char* faults = std::getenv("GPU_FAULTS");
  const char* trigger = std::getenv("GPU_TRIGGER");
  return faults != nullptr &&
         ("," + std::string(faults) + ",").find("," + fault + ",") != std::string::npos &&
         (trigger == nullptr || access(trigger, F_OK) == 0);
}

void Trace(const std::string& event) {
  if (const char* path = std::getenv("GPU_TRACE"))
    std::ofstream(path, std::ios::app) << event << "\n";
}

// Whether a kernel has been launched since the host last waited.
std::atomic<bool> is_busy = false;

// The tuner's timings are made up: a GEMM that was told how to split takes a millisecond, and any
// other takes 3.
std::atomic<int> last_milliseconds = 3;
std::atomic<bool> has_lost_context = false;

// Plants the faults of one launch in its arguments. Returns false if it should not run at all.
bool Tamper(const void* kernel, void** arguments, dim3& block, bool starts_early) {
  const char* mangled = nullptr;
  cudaFuncGetName(&mangled, kernel);
  const std::string name = mangled;
  {
    static std::mutex mutex;
    static std::set<std::string> loaded;
    const std::lock_guard lock(mutex);
    if (loaded.insert(name).second) Trace("loads " + name);
  }
  const auto hits = [&](const char* fault, const char* part_of_name) {
    return name.find(part_of_name) != std::string::npos && IsPlanted(fault);
  };
  if (hits("wgmma", "HopperGemm") || hits("cublaslt", "CublasEpilogue") ||
      hits("products", "SmallBatchGemm") || hits("products", "TiledGemm")) {
    static_cast<Gemm*>(arguments[0])->scale *= 1.1F;
  }
  if (name.find("Gemm") != std::string::npos) {
    Gemm& gemm = *static_cast<Gemm*>(arguments[0]);
    last_milliseconds = gemm.choice.splits != 0 ? 1 : 3;
    if (last_milliseconds == 1 && IsPlanted("fastest")) gemm.scale *= 1.25F;
    if (last_milliseconds == 1 && IsPlanted("fastest-address")) has_lost_context = true;
  }
  if (hits("attention", "DecodeAttention")) static_cast<AttentionOp*>(arguments[0])->scale *= 2;
  // Its threshold is then too high: every row that is kept is right, and some are dropped.
  if (hits("threshold", "RescoreLeaders")) static_cast<RescoreOp*>(arguments[0])->linear.scale *= 2;
  if (hits("hand-over", "HopperGemm") && static_cast<Gemm*>(arguments[0])->narrows_output)
    static_cast<Gemm*>(arguments[0])->scale *= 2;
  if (hits("leaders", "SmallBatchGemm") && static_cast<Gemm*>(arguments[0])->leaders != nullptr)
    static_cast<Gemm*>(arguments[0])->scale *= -1;
  // The runtime refuses the launch, and the context survives.
  if (hits("wgmma-launch", "HopperGemm")) block.x = 4096;
  while (hits("wgmma-hang", "HopperGemm")) pause();
  // As a race would, this shows only if the kernel before is still running.
  const bool overlaps = is_busy.exchange(true) && starts_early;
  return !(overlaps && hits("dependent-launch", "SmallBatchGemm")) &&
         !hits("experts", "CombinePairs") && !hits("packing", "RepackCodes");
}

cudaError_t AfterWait(cudaError_t result) {
  Trace("waits");
  is_busy = false;
  while (IsPlanted("hang")) pause();
  return has_lost_context || IsPlanted("illegal-address") ? cudaErrorIllegalAddress : result;
}

decltype(&cublasLtMatmulAlgoGetHeuristic) real_heuristic = nullptr;

cublasStatus_t Heuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                         cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                         cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                         cublasLtMatmulPreference_t preference, int wanted,
                         cublasLtMatmulHeuristicResult_t* results, int* count) {
  if (!IsPlanted("no-algorithm"))
    return real_heuristic(handle, operation, a, b, c, d, preference, wanted, results, count);
  Trace("finds no algorithm");
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

// The program opens cuBLASLt itself, so preloading does not replace its functions.
void* dlsym(void* library, const char* name) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  void* address = real(library, name);
  if (std::string_view(name) != "cublasLtMatmulAlgoGetHeuristic") return address;
  real_heuristic = reinterpret_cast<decltype(real_heuristic)>(address);
  return reinterpret_cast<void*>(Heuristic);
}

// What <<<...>>> calls. Under ptxsim, a kernel's handle is its address.
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  if (!Tamper(kernel, arguments, block, false)) return cudaSuccess;
  return REAL(__cudaLaunchKernel)(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  cudaLaunchConfig_t changed = *config;
  const bool starts_early = std::ranges::count(std::span(config->attrs, config->numAttrs),
                                               cudaLaunchAttributeProgrammaticStreamSerialization,
                                               &cudaLaunchAttribute::id) > 0;
  if (!Tamper(kernel, arguments, changed.blockDim, starts_early)) return cudaSuccess;
  return REAL(cudaLaunchKernelExC)(&changed, kernel, arguments);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  Trace("times");
  *milliseconds = static_cast<float>(last_milliseconds);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Trace("captures");
  return REAL(cudaStreamBeginCapture)(stream, mode);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph,
                                 unsigned long long flags) {
  if (IsPlanted("graph-memory")) return cudaErrorMemoryAllocation;
  return REAL(cudaGraphInstantiate)(instance, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  Trace("replays");
  if (IsPlanted("graphs")) return cudaSuccess;
  if (IsPlanted("graph-launch")) return cudaErrorMemoryAllocation;
  return REAL(cudaGraphLaunch)(instance, stream);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  Trace("allocates");
  return REAL(cudaMalloc)(memory, bytes);
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  Trace("allocates");
  return REAL(cudaMallocHost)(memory, bytes);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return AfterWait(REAL(cudaStreamSynchronize)(stream));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return AfterWait(REAL(cudaEventSynchronize)(event));
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
