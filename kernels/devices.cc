#include "kernels/devices.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/cgroup.h"
#include "base/files.h"
#include "base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/gpu_backend.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift {
namespace {

absl::StatusOr<OpenedDevice> OpenCpu(int threads, std::string why_not_gpu) {
  const char* forced = std::getenv("BITSIFT_CPU_KERNELS");
  const auto instruction_set = cpu::ChooseInstructionSet(forced != nullptr ? forced : "");
  RETURN_IF_ERROR(WithContext(instruction_set.status(), "BITSIFT_CPU_KERNELS"));
  return OpenedDevice{CreateCpuBackend(*instruction_set, threads), std::move(why_not_gpu)};
}

}  // namespace

absl::StatusOr<OpenedDevice> OpenDevice(std::string_view name, int threads,
                                        const GpuOptions& options) {
  const bool needs_gpu = options.activations != GemmType::k16Bit;
  if (needs_gpu && (name == "cpu" || name == "reference")) {
    return Invalid("only a GPU has a choice of activations, but the device is %s", name);
  }
  if (name == "cpu") return OpenCpu(threads, "the CPU was asked for");
  if (name == "reference") {
    return OpenedDevice{CreateReferenceBackend(), "the reference back end was asked for"};
  }
  int index = 0;
  const bool numbered = name.starts_with("cuda:") &&
                        absl::SimpleAtoi(std::string(name.substr(5)), &index) && index >= 0;
  if (name != "auto" && name != "cuda" && !numbered) {
    return Invalid("unknown device \"%s\": expected auto, cpu, cuda, cuda:N or reference", name);
  }
  absl::StatusOr<std::unique_ptr<Backend>> gpu = CreateCudaBackend(index, {.gpu = options});
  if (gpu.ok()) return OpenedDevice{*std::move(gpu), ""};
  if (name == "auto" && needs_gpu)
    return WithContext(gpu.status(), "8-bit activations rule out the CPU");
  if (name == "auto") return OpenCpu(threads, std::string(gpu.status().message()));
  return WithContext(gpu.status(), absl::StrFormat("cannot use the device %s", name));
}

absl::StatusOr<FastPaths> FastPathsWithout(const std::string& names) {
  FastPaths paths;
  for (const std::string& name :
       std::vector<std::string>(absl::StrSplit(names, ',', absl::SkipEmpty()))) {
    const auto* path = std::ranges::find(kFastPaths, name, &FastPath::name);
    if (path == kFastPaths.end())
      return Invalid("expected dependent-launch, wgmma, graphs or cublaslt, got \"%s\"", name);
    paths.*path->on = false;
  }
  return paths;
}

int DefaultThreadCount() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  // Hardware threads of one core share its vector units, and list the same siblings.
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string path =
        absl::StrFormat("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    cores.insert(ReadFile(path).value_or(path));
  }
  // Rounded down: a group that overruns its quota is stopped for the rest of the period, and every
  // stream with it.
  const auto count = static_cast<double>(cores.size());
  return std::max(1, static_cast<int>(std::min(count, CgroupCpuLimit().value_or(count))));
}

}  // namespace bitsift
