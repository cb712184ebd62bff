#include "kernels/cuda/runtime/cuda_backend.h"

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <utility>

#include "base/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/latent_attention.h"
#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/runtime/cublas_lt.h"
#include "kernels/cuda/runtime/device.h"
#include "kernels/cuda/runtime/graph.h"
#include "kernels/cuda/runtime/tuning.h"
#include "kernels/gpu_backend.h"

namespace bitsift {
namespace gpu {
namespace {

// cp.async and the 16 x 8 x 16 matrix instruction came with sm_80.
constexpr int kOldestMajorVersion = 8;
constexpr int kOldestFp8Architecture = 89;
constexpr int kOldestHopperArchitecture = 90;

struct CapturedOps {
  std::vector<Op> ops;
  Graph graph;
};

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(int index, const CudaOptions& options) : options_(options) {
    device_.index = index;
    device_.slice_bytes = options.slice_bytes;
    device_.plan.forced = options.forced;
    device_.cached_experts = &cached_experts_;
  }

  ~CudaBackend() override {
    device_.Enter();
    if (queue_.stream == nullptr) return;
    cudaStreamSynchronize(queue_.stream);
    for (cudaEvent_t event : events_) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    cudaStreamDestroy(queue_.stream);
  }

  absl::Status Start() {
    cudaDeviceProp properties{};
    RETURN_IF_ERROR(
        CudaStatus(cudaGetDeviceProperties(&properties, device_.index), "querying the GPU"));
    description_ =
        absl::StrFormat("%s, sm_%d%d", properties.name, properties.major, properties.minor);
    if (properties.major < kOldestMajorVersion) {
      return absl::FailedPreconditionError(
          absl::StrFormat("cuda:%d (%s) is too old: expected sm_80 (Ampere) or newer",
                          device_.index, description_));
    }
    RETURN_IF_ERROR(CudaStatus(cudaSetDevice(device_.index), "opening the GPU"));
    RETURN_IF_ERROR(ChooseKernels(properties));
    if (options_.gpu.tune_seconds > 0 && !options_.gpu.deterministic)
      tuner_ = OpenTuner(queue_, properties);
    RETURN_IF_ERROR(CudaStatus(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking),
                               "creating a stream"));
    for (cudaEvent_t& event : events_) {
      RETURN_IF_ERROR(CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                                 "creating an event"));
    }
    if (!queue_.uses.cublaslt) return absl::OkStatus();
    if (auto opened = CublasLt::Open(); opened.ok()) {
      cublas_ = *std::move(opened);
      device_.cublas = cublas_.get();
    } else {
      available_.cublaslt = queue_.uses.cublaslt = false;
      absl::StrAppendFormat(&description_, ", without cuBLASLt (%s)", opened.status().message());
    }
    return absl::OkStatus();
  }

  FastPaths fast_paths() const override { return queue_.uses; }

  absl::Status Restart(const FastPaths& paths) override {
    checked_kinds_.clear();
    graphs_.clear();
    for (const FastPath& path : kFastPaths) {
      const bool on = available_.*path.on && options_.gpu.fast_paths.*path.on && paths.*path.on;
      if (std::exchange(queue_.uses.*path.on, on) != on) device_.plan.Clear();
    }
    return Recover();
  }

  TuningReport FinishTuning() override {
    if (!tuner_) return {};
    return {tuner_->TakeTunings(), tuner_->Save()};
  }

  void SetChecks(const GpuChecks& checks) override {
    checks_ = checks;
    device_.serial = checks.serial;
  }

  DeviceInfo device() const override {
    DeviceInfo info{.name = absl::StrFormat("cuda:%d", device_.index),
                    .description = description_,
                    .shares_host_memory = false,
                    .forbids_rescoring = options_.gpu.deterministic};
    for (const FastPath& path : kFastPaths) {
      if (available_.*path.on && !(queue_.uses.*path.on))
        absl::StrAppendFormat(&info.description, ", %s off", path.name);
    }
    return info;
  }

  MemoryInfo memory() const override {
    device_.Enter();
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    device_.Enter();
    return AllocateOnDevice(bytes);
  }

  absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) override {
    device_.Enter();
    return AllocatePinned(bytes);
  }

  absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers, int64_t bytes) override {
    device_.Enter();
    graphs_.clear();
    return cached_experts_.Add(queue_, layers, bytes);
  }

  absl::StatusOr<int64_t> Reserve(std::span<const Op> largest) override {
    RETURN_IF_ERROR(Finish());
    ASSIGN_OR_RETURN(const bool moved,
                     device_.scratch.Grow(Planned(largest, {}), AllocateOnDevice));
    if (moved) graphs_.clear();
    RETURN_IF_ERROR(ClearCounters());
    return device_.scratch.sizes().bytes();
  }

  int64_t ScratchBytes(std::span<const Op> largest) const override {
    return Planned(largest, device_.scratch.sizes()).bytes();
  }

  int64_t KvPageBytes(const AttentionShape& shape) const override { return CachedPageBytes(shape); }
  int64_t LatentPageBytes(const LatentShape& shape) const override {
    return CachedPageBytes(shape);
  }

  void Upload(void* device, const void* host, int64_t bytes) override {
    device_.Enqueue(bytes, "copying to the GPU", [&](const Queue& queue) {
      cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, queue.stream);
    });
  }

  void Download(void* host, const void* device, int64_t bytes) override {
    device_.Enqueue(bytes, "copying from the GPU", [&](const Queue& queue) {
      cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue.stream);
    });
  }

  void Run(const Op& op) override {
    DCHECK(!status_.ok() || device_.scratch.sizes().Covers(Planned({&op, 1}, {})));
    std::visit(
        [this](const auto& typed) {
          if (!Intercept(typed)) gpu::Run(device_, typed);
        },
        op);
  }

  void RunAll(std::span<const Op> ops) override {
    if (checks_.operations) return RunAllChecked(ops);
    while (!ops.empty()) {
      const std::optional<Fusion> fusion = FindFusion(device_, ops);
      fusion ? fusion->run() : Run(ops.front());
      ops = ops.subspan(fusion ? fusion->ops.size() : 1);
    }
  }

  void Replay(std::span<const Op> ops) override {
    if (!queue_.uses.graphs || checks_.operations || checks_.serial) return RunAll(ops);
    device_.Enqueue(std::ssize(ops), "repeating a step", [&](const Queue& queue) {
      const Graph* graph = FindGraph(ops);
      if (graph == nullptr) {
        // A graph only saves time, so a list that cannot have one is launched kernel by kernel.
        AddGraph(ops).IgnoreError();
        graph = &graphs_.back().graph;
      }
      if (status_.ok() && !graph->Launch(queue)) RunAll(ops);
    });
  }

  bool Capture(std::span<const Op> ops) override {
    if (!queue_.uses.graphs || ops.empty() || FindGraph(ops) != nullptr) return false;
    device_.Enqueue(1, "capturing a step",
                    [&](const Queue& /*queue*/) { status_.Update(AddGraph(ops)); });
    return true;
  }

  Fence Mark() override {
    ++marks_;
    device_.Enqueue(1, "marking the queue",
                    [&](const Queue& queue) { cudaEventRecord(EventOf(marks_), queue.stream); });
    return marks_;
  }

  absl::Status Wait(Fence fence) override {
    device_.Enter();
    // After a failure nothing is marked, and the caller is about to free what earlier work uses.
    const cudaError_t error =
        status_.ok() ? cudaEventSynchronize(EventOf(fence)) : cudaStreamSynchronize(queue_.stream);
    status_.Update(CudaStatus(error, "running queued work"));
    return status_;
  }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence residence) override {
    device_.Enter();
    ASSIGN_OR_RETURN(auto packed, PackedWeights::Create(queue_, slices, residence));
    // Operations name Weights by their address. A graph of freed ones must not match their
    // successors.
    if (!packed_addresses_.insert(packed.get()).second) graphs_.clear();
    if (checks_.packing && checked_formats_.insert(FormatName(packed->format())).second)
      RETURN_IF_ERROR(CheckPacking(subject(), *packed, *slices.back()));
    return packed;
  }

  // `sizes`, grown to serve the operations.
  ScratchSizes Planned(std::span<const Op> ops, ScratchSizes sizes) const {
    for (const Op& op : ops)
      std::visit([&](const auto& typed) { Plan(device_, typed, sizes); }, op);
    return sizes;
  }

  absl::Status ClearCounters() {
    for (const std::span<std::byte> counters : device_.scratch.Counters())
      cudaMemsetAsync(counters.data(), 0, counters.size(), queue_.stream);
    return CudaStatus(cudaGetLastError(), "clearing scratch memory");
  }

  absl::Status Recover() {
    device_.Enter();
    // An error that has ended the context comes back from every call, and any other does not.
    status_ = CudaStatus(cudaStreamSynchronize(queue_.stream), "running queued work");
    RETURN_IF_ERROR(status_);
    // A kernel that failed may have left counters half way.
    return ClearCounters();
  }

  // Lists for batches of different sizes differ in their first operation, so the search is short.
  const Graph* FindGraph(std::span<const Op> ops) const {
    for (const CapturedOps& captured : graphs_) {
      if (std::ranges::equal(captured.ops, ops)) return &captured.graph;
    }
    return nullptr;
  }

  // A failed capture is kept too, so that it is not tried at every step.
  absl::Status AddGraph(std::span<const Op> ops) {
    graphs_.push_back({{ops.begin(), ops.end()}, Graph()});
    return graphs_.back().graph.Capture(queue_, [&] { RunAll(ops); });
  }

  DeviceUnderTest subject() { return {*this, queue_, &device_}; }

  // Runs `check` with the back end unchecked, and notes the kind if that passes.
  absl::Status CheckKind(const std::string& kind, absl::FunctionRef<absl::Status()> check) {
    const GpuChecks checks = checks_;
    SetChecks({});
    const absl::Status status = WithContext(check(), "checking " + kind);
    SetChecks(checks);
    if (status.ok()) checked_kinds_.insert(kind);
    return status;
  }

  // Returns whether the checks have run the operation, or dropped it.
  template <typename T>
  bool Intercept(const T& op) {
    if constexpr (HasCheck<T>) {
      if (!checks_.operations || !status_.ok() || TokensIn(op) == 0) return false;
      const std::string kind = KindOf(subject(), op);
      if (checked_kinds_.contains(kind)) return checks_.drops_repeats;
      status_ = CheckKind(kind, [&] { return RunChecked(subject(), op); });
      return true;
    } else {
      return false;
    }
  }

  // Chooses the kernels of the list's first operation.
  void Tune(std::span<const Op> ops) {
    if (!checks_.tunes || !tuner_ || !status_.ok()) return;
    const auto check = [&]<typename T>(const T& op) -> absl::Status {
      if constexpr (HasCheck<T>) {
        const std::string kind = KindOf(subject(), op);
        if (!checked_kinds_.contains(kind))
          return CheckKind(kind, [&] { return RunChecked(subject(), op); });
      }
      return absl::OkStatus();
    };
    const absl::Status status =
        TuneFirst({device_, *tuner_, [&](const Op& op) { return std::visit(check, op); },
                   [&] { return Recover(); }},
                  ops);
    status_.Update(status);
  }

  // Runs a list one operation at a time. A fusion is checked after its last operation, when all its
  // kernels have been chosen and proved.
  void RunAllChecked(std::span<const Op> ops) {
    for (size_t i = 0; i < ops.size(); ++i) {
      Tune(ops.subspan(i));
      Run(ops[i]);
      // A fusion's check repeats operations, which spoils the step's results.
      if (!checks_.drops_repeats) continue;
      // A fusion that ends here started at most two operations earlier.
      for (size_t first = i - std::min<size_t>(i, 2); first < i && status_.ok(); ++first) {
        const std::optional<Fusion> fusion = FindFusion(device_, ops.subspan(first, i + 1 - first));
        if (!fusion) continue;
        const std::string kind = KindOf(subject(), *fusion);
        if (!checked_kinds_.contains(kind))
          status_ = CheckKind(kind, [&] { return CheckFusion(subject(), *fusion); });
      }
    }
  }

  absl::Status ChooseKernels(const cudaDeviceProp& properties) {
    LoadedCode code;
    RETURN_IF_ERROR(WithContext(CudaStatus(FindLoadedCode(&code), "loading this build's kernels"),
                                description_));
    const GpuOptions& options = options_.gpu;
    available_.dependent_launch =
        code.architecture >= kOldestHopperArchitecture && !options.portable;
    available_.wgmma = code.has_wgmma && !options.portable;
    queue_ = {.multiprocessors = properties.multiProcessorCount,
              .shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
              .options = options};
    for (const FastPath& path : kFastPaths)
      queue_.uses.*path.on = available_.*path.on && options.fast_paths.*path.on;
    if (options.activations == GemmType::kFp8 && code.architecture < kOldestFp8Architecture) {
      return absl::FailedPreconditionError(
          absl::StrFormat("fp8 activations need code for sm_89 or newer, but cuda:%d (%s) runs "
                          "code for sm_%d: use int8",
                          device_.index, description_, code.architecture));
    }
    if (code.has_wgmma && options.portable) description_ += ", portable kernels";
    if (options.deterministic) description_ += ", deterministic";
    if (options.activations != GemmType::k16Bit)
      description_ +=
          options.activations == GemmType::kFp8 ? ", fp8 activations" : ", int8 activations";
    return absl::OkStatus();
  }

  // An old fence shares its event with a later one, and waiting for that is only safer.
  cudaEvent_t EventOf(Fence fence) const { return events_[fence % events_.size()]; }

  CudaOptions options_;
  std::string description_;
  FastPaths available_;  // on this GPU, in this build
  Device device_;
  Queue& queue_ = device_.queue;
  absl::Status& status_ = device_.status;
  GpuChecks checks_;
  std::optional<Tuner> tuner_;
  std::set<std::string> checked_kinds_;
  std::set<std::string> checked_formats_;
  std::array<cudaEvent_t, 8> events_{};
  Fence marks_ = 0;
  std::unique_ptr<CublasLt> cublas_;
  CachedExperts cached_experts_;
  std::deque<CapturedOps> graphs_;
  std::set<const Weights*> packed_addresses_;
};

absl::Status CheckDeviceExists(int index) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return absl::FailedPreconditionError("no NVIDIA driver is installed");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the NVIDIA driver supports CUDA %d.%d, expected %d.0 or newer",
                        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000));
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) {
    return absl::FailedPreconditionError(
        "the NVIDIA driver sees no GPU (check nvidia-smi and CUDA_VISIBLE_DEVICES)");
  }
  RETURN_IF_ERROR(CudaStatus(error, "looking for GPUs"));
  if (index < 0 || index >= count) {
    return Invalid("there is no cuda:%d: this machine's GPUs are numbered from 0 to %d", index,
                   count - 1);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace gpu

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int index, const CudaOptions& options) {
  RETURN_IF_ERROR(gpu::CheckDeviceExists(index));
  auto backend = std::make_unique<gpu::CudaBackend>(index, options);
  RETURN_IF_ERROR(backend->Start());
  return backend;
}

}  // namespace bitsift
