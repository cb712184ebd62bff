#include "kernels/cuda/runtime/tuning.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/runtime/graph.h"

namespace bitsift::gpu {
namespace {

// A run of about this many multiplications lasts long enough for events to time it.
constexpr int64_t kRunProducts = int64_t{1} << 36;
constexpr int64_t kMostRunOps = 32;
constexpr int kTimedRuns = 3;

// The times of two points in a stream's work.
class Stopwatch {
 public:
  Stopwatch() {
    for (Event& event : events_) {
      cudaEvent_t created = nullptr;
      cudaEventCreate(&created);
      event.reset(created);
    }
  }

  absl::StatusOr<absl::Duration> Time(const Queue& queue, absl::FunctionRef<void()> work) const {
    cudaEventRecord(events_[0].get(), queue.stream);
    work();
    cudaEventRecord(events_[1].get(), queue.stream);
    float milliseconds = 0;
    RETURN_IF_ERROR(CudaStatus(cudaEventSynchronize(events_[1].get()), "timing a kernel"));
    RETURN_IF_ERROR(
        CudaStatus(cudaEventElapsedTime(&milliseconds, events_[0].get(), events_[1].get()),
                   "timing a kernel"));
    return absl::Milliseconds(milliseconds);
  }

 private:
  using Event =
      std::unique_ptr<CUevent_st, decltype([](cudaEvent_t event) { cudaEventDestroy(event); })>;

  std::array<Event, 2> events_;
};

// Choices hold only for the same fast paths and activations, so those are part of a case's name.
std::string NameOnFile(const Queue& queue, const GemmCase& gemm) {
  std::string name = gemm.Name();
  if (queue.options.activations != GemmType::k16Bit)
    name += queue.options.activations == GemmType::kFp8 ? ", in fp8" : ", in int8";
  for (const FastPath& path : kFastPaths) {
    if (!(queue.uses.*path.on)) absl::StrAppend(&name, ", no ", std::string(path.name));
  }
  return name;
}

absl::Status StatusOf(const absl::Status& status) { return status; }
absl::Status StatusOf(const absl::StatusOr<absl::Duration>& time) { return time.status(); }

// Tunes one operation, which is a LinearOp or an ExpertsOp.
template <typename T>
class OpTuning {
 public:
  OpTuning(const TuningHost& host, const T& op, std::span<const Op> step)
      : host_(host), device_(host.device), op_(op), step_(step) {}

  absl::Status Run() {
    for (const GemmCase& gemm : CasesOf(device_, op_)) {
      if (!device_.plan.Has(gemm) && gemm.Candidates(device_.queue).size() > 1)
        RETURN_IF_ERROR(Tune(gemm));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Tune(const GemmCase& gemm) {
    const std::vector<KernelChoice> choices = gemm.Candidates(device_.queue);
    std::vector<std::string> names(choices.size());
    std::ranges::transform(choices, names.begin(),
                           [](const auto& choice) { return NameOf(choice); });
    const std::vector<T> run = RunFor(gemm);
    const std::span<float> output = OutputsOf(op_);
    std::vector<float> before(op_.accumulate || op_.input == op_.output ? output.size() : 0);
    Copy(before.data(), output.data(), before.size());
    RETURN_IF_ERROR(device_.status);

    // Every trial starts from the same output, and leaves the device in order.
    const auto trial = [&](size_t index, auto work) -> decltype(work()) {
      RETURN_IF_ERROR(device_.status);
      device_.plan.Set(gemm, choices[index]);
      auto result = work();
      if (!result.ok() && !host_.recover().ok()) {
        device_.status = WithContext(StatusOf(result),
                                     absl::StrCat("trying ", names[index], " for ", gemm.Name()));
      }
      Copy(output.data(), before.data(), before.size());
      return result;
    };
    const absl::StatusOr<size_t> chosen = host_.tuner.Choose(
        NameOnFile(device_.queue, gemm), names,
        {[&](size_t index) { return trial(index, [&] { return Time(run); }); },
         [&](size_t index) { return trial(index, [&] { return host_.check(op_); }); },
         gemm.shape.tokens <= kMostSmallBatchTokens});
    device_.plan.Set(gemm, choices[chosen.value_or(0)]);
    return chosen.status();
  }

  void Copy(float* to, const float* from, size_t count) {
    device_.Enqueue(count, "tuning", [&](const Queue& queue) {
      cudaMemcpyAsync(to, from, count * sizeof(float), cudaMemcpyDefault, queue.stream);
      cudaStreamSynchronize(queue.stream);
    });
  }

  // The operation, with the weights of each layer in turn.
  std::vector<T> RunFor(const GemmCase& gemm) const {
    const GemmShape& shape = gemm.shape;
    const int64_t products = shape.rows * shape.columns * shape.tokens * std::max(gemm.choices, 1);
    const size_t most = std::clamp<int64_t>(kRunProducts / products, 1, kMostRunOps);
    const auto names_of = [&](const T& op) {
      std::string names;
      for (const GemmCase& part : CasesOf(device_, op)) names += part.Name();
      return names;
    };
    const std::string own_names = names_of(op_);
    std::vector<T> run;
    for (const Op& op : step_) {
      const T* other = std::get_if<T>(&op);
      if (run.size() == most || other == nullptr || !HaveSameShapes(*other, op_) ||
          names_of(*other) != own_names)
        continue;
      run.push_back(op_);
      run.back().weights = other->weights;
    }
    return run;
  }

  static bool HaveSameShapes(const T& a, const T& b) {
    if constexpr (std::is_same_v<T, LinearOp>) {
      return a.gated == b.gated && a.total_rows() == b.total_rows();
    } else {
      return (a.weights.up == nullptr) == (b.weights.up == nullptr);
    }
  }

  // Of one operation, in the fastest of a few runs. As a graph, a run does not wait for the host.
  absl::StatusOr<absl::Duration> Time(std::span<const T> run) {
    const Queue& queue = device_.queue;
    const auto queue_each = [&] {
      for (const T& op : run) gpu::Run(device_, op);
    };
    // This loads the kernels.
    gpu::Run(device_, op_);
    Graph graph;
    if (queue.uses.graphs) graph.Capture(queue, queue_each).IgnoreError();
    absl::Duration least = absl::InfiniteDuration();
    for (int i = 0; i < kTimedRuns; ++i) {
      RETURN_IF_ERROR(device_.status);
      ASSIGN_OR_RETURN(const absl::Duration time, stopwatch_.Time(queue, [&] {
        if (!graph.Launch(queue)) queue_each();
      }));
      least = std::min(least, time);
    }
    RETURN_IF_ERROR(device_.status);
    return least / run.size();
  }

  const TuningHost& host_;
  Device& device_;
  const T& op_;
  std::span<const Op> step_;
  Stopwatch stopwatch_;
};

}  // namespace

Tuner OpenTuner(const Queue& queue, const cudaDeviceProp& properties) {
  const GpuOptions& options = queue.options;
  const absl::Duration budget = absl::Seconds(options.tune_seconds);
  if (options.plan_folder.empty()) return {{}, budget};
  int cuda = 0;
  cudaDriverGetVersion(&cuda);
  const auto hash_of = [](const char* file) {
    return std::hash<std::string>()(ReadFile(file).value_or(""));
  };
  const std::string identity = absl::StrCat(
      properties.name, " ", properties.major, ".", properties.minor, " ", queue.multiprocessors,
      " ", cuda, " ", hash_of("/proc/driver/nvidia/version"), " ", hash_of("/proc/self/exe"));
  return {std::filesystem::path(options.plan_folder) /
              absl::StrCat(absl::Hex(std::hash<std::string>()(identity), absl::kZeroPad16), ".tsv"),
          budget};
}

absl::Status TuneFirst(const TuningHost& host, std::span<const Op> ops) {
  if (const auto* linear = std::get_if<LinearOp>(&ops.front()))
    return OpTuning(host, *linear, ops).Run();
  if (const auto* experts = std::get_if<ExpertsOp>(&ops.front()))
    return OpTuning(host, *experts, ops).Run();
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
