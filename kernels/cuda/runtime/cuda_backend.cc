#include "kernels/cuda/runtime/cuda_backend.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/logits/sample.h"
#include "kernels/cuda/rows/elementwise.h"
#include "kernels/cuda/rows/rows.h"
#include "kernels/cuda/runtime/graphs.h"
#include "kernels/gpu_backend.h"

namespace bitsift {
namespace gpu {
namespace {

// cp.async and the 16 x 8 x 16 matrix instruction came with sm_80.
constexpr int kOldestMajorVersion = 8;
constexpr int kOldestFp8Architecture = 89;
constexpr int kOldestDependentLaunchArchitecture = 90;

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(int index, const CudaOptions& options) : index_(index), options_(options) {}

  ~CudaBackend() override {
    Enter();
    if (queue_.stream == nullptr) return;
    cudaStreamSynchronize(queue_.stream);
    for (cudaEvent_t event : events_) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    cudaStreamDestroy(queue_.stream);
  }

  absl::Status Start() {
    cudaDeviceProp properties{};
    RETURN_IF_ERROR(CudaStatus(cudaGetDeviceProperties(&properties, index_), "querying the GPU"));
    description_ =
        absl::StrFormat("%s, sm_%d%d", properties.name, properties.major, properties.minor);
    if (properties.major < kOldestMajorVersion) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "cuda:%d (%s) is too old: expected sm_80 (Ampere) or newer", index_, description_));
    }
    RETURN_IF_ERROR(CudaStatus(cudaSetDevice(index_), "opening the GPU"));
    RETURN_IF_ERROR(ChooseKernels(properties));
    RETURN_IF_ERROR(CudaStatus(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking),
                               "creating a stream"));
    for (cudaEvent_t& event : events_) {
      RETURN_IF_ERROR(CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                                 "creating an event"));
    }
    if (!queue_.uses.cublaslt) return absl::OkStatus();
    if (auto opened = CublasLt::Open(); opened.ok()) {
      cublas_ = *std::move(opened);
    } else {
      available_.cublaslt = queue_.uses.cublaslt = false;
      absl::StrAppendFormat(&description_, ", without cuBLASLt (%s)", opened.status().message());
    }
    return absl::OkStatus();
  }

  FastPaths fast_paths() const override { return queue_.uses; }

  absl::Status Restart(const FastPaths& paths) override {
    Enter();
    // An error that has ended the context comes back from every call, and any other does not.
    status_ = CudaStatus(cudaStreamSynchronize(queue_.stream), "running queued work");
    checked_kinds_.clear();
    for (const FastPath& path : kFastPaths)
      queue_.uses.*path.on =
          available_.*path.on && options_.gpu.fast_paths.*path.on && paths.*path.on;
    // This also clears the counters that a kernel which never ran has left half way.
    return Reserve(limits_).status();
  }

  void SetChecks(const Checks& checks) override { checks_ = checks; }

  DeviceInfo device() const override {
    DeviceInfo info{.name = absl::StrFormat("cuda:%d", index_),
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
    Enter();
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    return {static_cast<int64_t>(total), static_cast<int64_t>(free)};
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    Enter();
    return AllocateOnDevice(bytes);
  }

  absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) override {
    Enter();
    return AllocatePinned(bytes);
  }

  absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers, int64_t bytes) override {
    Enter();
    graphs_ = {};
    return experts_.Cache(queue_, layers, bytes);
  }

  absl::StatusOr<int64_t> Reserve(const Limits& limits) override {
    if (limits.vocabulary > kMaxVocabulary) {
      return Invalid("a vocabulary on the GPU has at most %d tokens, got %d", kMaxVocabulary,
                     limits.vocabulary);
    }
    RETURN_IF_ERROR(Finish());
    graphs_ = {};
    scratch_ = {};
    limits_ = limits;
    linear_ = LinearRunner(queue_, queue_.uses.cublaslt ? cublas_.get() : nullptr,
                           options_.slice_bytes, limits, scratch_);
    attention_ = AttentionRunner(queue_, limits, scratch_);
    experts_.Reserve(queue_, limits, scratch_);
    sample_scratch_ = scratch_.Allocate<uint32_t>(SampleScratchWords(queue_, limits));
    RETURN_IF_ERROR(scratch_.status());
    RETURN_IF_ERROR(CudaStatus(cudaGetLastError(), "clearing scratch memory"));
    return scratch_.bytes();
  }

  int64_t KvPageBytes(const AttentionShape& shape) const override { return CachedPageBytes(shape); }

  void Upload(void* device, const void* host, int64_t bytes) override {
    Enqueue(bytes, "copying to the GPU",
            [&] { cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, queue_.stream); });
  }

  void Download(void* host, const void* device, int64_t bytes) override {
    Enqueue(bytes, "copying from the GPU",
            [&] { cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue_.stream); });
  }

  void RecordTokens(const RecordTokensOp& op) override {
    Enqueue(op.batch.tokens, "recording tokens", [&] { LaunchRecordTokens(queue_, op); });
  }

  void GatherRows(const GatherRowsOp& op) override {
    Enqueue(op.count, "gathering rows", [&] { LaunchGatherRows(queue_, op); });
  }

  void Dequantize(const DequantizeOp& op) override {
    Enqueue(op.count, "dequantizing", [&] { LaunchDequantize(queue_, op); });
  }

  void ChosenRows(const ChosenRowsOp& op) override {
    if (Intercept(op.linear.tokens, op)) return;
    Enqueue(op.linear.tokens, "starting a product", [&] { linear_.RunChosenRows(op); });
  }

  void Rescore(const RescoreOp& op) override {
    if (Intercept(op.linear.tokens, op)) return;
    Enqueue(op.linear.tokens, "rescoring", [&] { linear_.RunRescore(op); });
  }

  void Route(const RouteOp& op) override {
    if (Intercept(op.tokens, op)) return;
    Enqueue(op.tokens, "routing", [&] { LaunchRoute(queue_, op); });
  }

  void Experts(const ExpertsOp& op) override {
    if (Intercept(op.tokens, op)) return;
    Enqueue(op.tokens, "starting experts", [&] { experts_.Run(op, linear_); });
  }

  void Shortlist(const ShortlistOp& op) override {
    Enqueue(op.rows, "shortlisting", [&] { LaunchShortlist(queue_, op); });
  }

  void Linear(const LinearOp& op) override {
    if (Intercept(op.tokens, op)) return;
    Enqueue(op.tokens, "starting a product", [&] { status_.Update(linear_.Run(op)); });
  }

  void Attention(const AttentionOp& op) override {
    if (Intercept(op.batch.tokens, op)) return;
    Enqueue(op.batch.tokens, "starting attention", [&] { attention_.Run(op); });
  }

  void AddNormed(const AddNormedOp& op) override {
    if (Intercept(op.tokens, op)) return;
    Enqueue(op.tokens, "adding to the residual", [&] { LaunchAddNormed(queue_, op); });
  }

  void SoftCap(const SoftCapOp& op) override {
    Enqueue(op.count, "capping", [&] { LaunchSoftCap(queue_, op); });
  }

  void Mask(const MaskOp& op) override {
    Enqueue(op.rows, "masking", [&] { LaunchMask(queue_, op); });
  }

  void Bias(const BiasOp& op) override {
    Enqueue(op.rows, "adding biases", [&] { LaunchBias(queue_, op); });
  }

  void Logprobs(const LogprobsOp& op) override {
    Enqueue(op.rows, "finding log-probabilities", [&] { LaunchLogprobs(queue_, op); });
  }

  void Sample(const SampleOp& op) override {
    Enqueue(op.rows, "starting to sample", [&] { LaunchSample(queue_, op, sample_scratch_); });
  }

  void Repeat(uint64_t key, absl::FunctionRef<void()> work) override {
    if (!queue_.uses.graphs || checks_.operations || checks_.serial) return work();
    Enqueue(1, "repeating a step", [&] {
      // A graph only saves time, so a step that cannot have one is launched kernel by kernel.
      if (!graphs_.Knows(key)) graphs_.Capture(queue_, key, work).IgnoreError();
      if (status_.ok() && !graphs_.Launch(queue_, key)) work();
    });
  }

  bool Capture(uint64_t key, absl::FunctionRef<void()> work) override {
    if (!queue_.uses.graphs || graphs_.Knows(key)) return false;
    Enqueue(1, "capturing a step", [&] { status_.Update(graphs_.Capture(queue_, key, work)); });
    return true;
  }

  Fence Mark() override {
    ++marks_;
    Enqueue(1, "marking the queue", [&] { cudaEventRecord(EventOf(marks_), queue_.stream); });
    return marks_;
  }

  absl::Status Wait(Fence fence) override {
    Enter();
    // After a failure nothing is marked, and the caller is about to free what earlier work uses.
    const cudaError_t error =
        status_.ok() ? cudaEventSynchronize(EventOf(fence)) : cudaStreamSynchronize(queue_.stream);
    status_.Update(CudaStatus(error, "running queued work"));
    return status_;
  }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence residence) override {
    Enter();
    ASSIGN_OR_RETURN(auto packed, PackedWeights::Create(queue_, slices, residence));
    if (checks_.packing && checked_formats_.insert(FormatName(packed->format())).second)
      RETURN_IF_ERROR(CheckPacking(subject(), *packed, *slices.back()));
    return packed;
  }

  Subject subject() { return {*this, queue_, limits_, queue_.uses.cublaslt}; }

  // Returns whether the checks have run the operation, or dropped it.
  template <typename Op>
  bool Intercept(int tokens, const Op& op) {
    if (!checks_.operations || tokens == 0 || !status_.ok()) return false;
    const auto [kind, is_new] = checked_kinds_.insert(KindOf(subject(), op));
    if (!is_new) return checks_.drops_repeats;
    const Checks checks = std::exchange(checks_, {});
    status_ = WithContext(RunChecked(subject(), op), "checking " + *kind);
    checks_ = checks;
    return true;
  }

  absl::Status ChooseKernels(const cudaDeviceProp& properties) {
    LoadedCode code;
    RETURN_IF_ERROR(WithContext(CudaStatus(FindLoadedCode(&code), "loading this build's kernels"),
                                description_));
    const GpuOptions& options = options_.gpu;
    available_.dependent_launch =
        code.architecture >= kOldestDependentLaunchArchitecture && !options.portable;
    available_.wgmma = code.has_wgmma && !options.portable;
    queue_ = {.multiprocessors = properties.multiProcessorCount,
              .options = options,
              .overrides = options_.overrides};
    for (const FastPath& path : kFastPaths)
      queue_.uses.*path.on = available_.*path.on && options.fast_paths.*path.on;
    if (options.activations == Activations::kFp8 && code.architecture < kOldestFp8Architecture) {
      return absl::FailedPreconditionError(
          absl::StrFormat("fp8 activations need code for sm_89 or newer, but cuda:%d (%s) runs "
                          "code for sm_%d: use int8",
                          index_, description_, code.architecture));
    }
    if (code.has_wgmma && options.portable) description_ += ", portable kernels";
    if (options.deterministic) description_ += ", deterministic";
    if (options.activations != Activations::k16Bit)
      description_ +=
          options.activations == Activations::kFp8 ? ", fp8 activations" : ", int8 activations";
    return absl::OkStatus();
  }

  // The current device belongs to the thread, and threads may take turns with a back end.
  void Enter() const { cudaSetDevice(index_); }

  // Queues work of this size, unless it is empty or something has failed.
  template <typename Work>
  void Enqueue(int64_t size, const char* doing, Work work) {
    if (size == 0 || !status_.ok()) return;
    Enter();
    work();
    status_.Update(CudaStatus(cudaGetLastError(), doing));
    if (checks_.serial) status_.Update(CudaStatus(cudaStreamSynchronize(queue_.stream), doing));
  }

  // An old fence shares its event with a later one, and waiting for that is only safer.
  cudaEvent_t EventOf(Fence fence) const { return events_[fence % events_.size()]; }

  int index_;
  CudaOptions options_;
  std::string description_;
  FastPaths available_;  // on this GPU, in this build
  Queue queue_;
  Limits limits_;
  Checks checks_;
  std::set<std::string> checked_kinds_;
  std::set<std::string> checked_formats_;
  std::array<cudaEvent_t, 8> events_{};
  Fence marks_ = 0;
  absl::Status status_;
  std::unique_ptr<CublasLt> cublas_;
  ScratchAllocator scratch_;
  Graphs graphs_;
  LinearRunner linear_;
  ExpertsRunner experts_;
  AttentionRunner attention_;
  uint32_t* sample_scratch_ = nullptr;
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
