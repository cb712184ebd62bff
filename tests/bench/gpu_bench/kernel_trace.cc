#include "tests/bench/gpu_bench/kernel_trace.h"

#include <cupti_activity.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/status.h"
#include "tests/bench/gpu_bench/launch_log.h"
#include "tests/kernels/device_data.h"

namespace bitsift::bench {
namespace {

// CUPTI's callbacks take no argument of ours, and may run on its own thread until the process ends.
struct Cupti {
  decltype(&cuptiActivityRegisterCallbacks) register_callbacks = nullptr;
  decltype(&cuptiActivityEnable) enable = nullptr;
  decltype(&cuptiActivityGetNextRecord) next_record = nullptr;
  decltype(&cuptiActivityFlushAll) flush = nullptr;
  std::mutex mutex;
  std::vector<CUpti_ActivityKernel10> kernels;  // guarded by `mutex`; CUPTI keeps their names
};

Cupti& cupti = *new Cupti;

absl::Status CuptiStatus(CUptiResult result, const char* doing) {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("CUPTI gave error %d while %s", static_cast<int>(result), doing));
}

void GiveBuffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *size = 8 << 20;
  *buffer = static_cast<uint8_t*>(std::malloc(*size));
  *most_records = 0;
}

void TakeBuffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
                size_t valid_bytes) {
  const std::lock_guard lock(cupti.mutex);
  for (CUpti_Activity* record = nullptr;
       cupti.next_record(buffer, valid_bytes, &record) == CUPTI_SUCCESS;) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
      cupti.kernels.push_back(*reinterpret_cast<const CUpti_ActivityKernel10*>(record));
  }
  std::free(buffer);
}

class CuptiTrace final : public KernelTrace {
 public:
  Json Take() override {
    Require(CuptiStatus(cupti.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "flushing"));
    const std::lock_guard lock(cupti.mutex);
    std::vector<CUpti_ActivityKernel10> kernels = std::exchange(cupti.kernels, {});
    // A kernel that CUPTI could not time has zeros.
    std::erase_if(kernels, [](const auto& kernel) { return kernel.start == 0; });
    std::ranges::sort(kernels, [](const auto& a, const auto& b) { return a.start < b.start; });
    Json timeline = Json::array();
    for (const CUpti_ActivityKernel10& kernel : kernels) {
      timeline.push_back({{"kernel", KernelName(kernel.name)},
                          {"start_ns", kernel.start - kernels.front().start},
                          {"end_ns", kernel.end - kernels.front().start},
                          {"grid", {+kernel.gridX, +kernel.gridY, +kernel.gridZ}}});
    }
    return timeline;
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<KernelTrace>> KernelTrace::Start() {
  void* library = dlopen("libcupti.so.13", RTLD_NOW);
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    return function != nullptr;
  };
  if (library == nullptr || !find(cupti.register_callbacks, "cuptiActivityRegisterCallbacks") ||
      !find(cupti.enable, "cuptiActivityEnable") ||
      !find(cupti.next_record, "cuptiActivityGetNextRecord") ||
      !find(cupti.flush, "cuptiActivityFlushAll")) {
    return absl::UnavailableError(dlerror());
  }
  RETURN_IF_ERROR(CuptiStatus(cupti.register_callbacks(GiveBuffer, TakeBuffer), "starting"));
  RETURN_IF_ERROR(CuptiStatus(cupti.enable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), "starting"));
  return std::make_unique<CuptiTrace>();
}

}  // namespace bitsift::bench
