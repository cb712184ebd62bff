#include "tests/bench/gpu_bench/launch_log.h"

#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/str_replace.h"

namespace bitsift::bench {
namespace {

thread_local std::optional<Json> launch_log;

}  // namespace

Json LaunchesOf(absl::FunctionRef<void()> work) {
  launch_log = Json::array();
  work();
  return *std::exchange(launch_log, std::nullopt);
}

std::string KernelName(const char* mangled) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::string name = absl::StrReplaceAll(
      demangled ? demangled.get() : mangled,
      {{"void ", ""}, {"bitsift::", ""}, {"gpu::", ""}, {"(anonymous namespace)::", ""}});
  return name.substr(0, name.rfind('('));
}

// The linker's --wrap gives these two their names.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**);

extern "C" cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config,
                                                  const void* kernel, void** arguments) {
  if (const char* name = nullptr; launch_log && cudaFuncGetName(&name, kernel) == cudaSuccess) {
    const dim3 grid = config->gridDim;
    launch_log->push_back({{"kernel", KernelName(name)}, {"grid", {grid.x, grid.y, grid.z}}});
  }
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace bitsift::bench
