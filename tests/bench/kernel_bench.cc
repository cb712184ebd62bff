// Times a back end's operations at the sizes of real models.
//
// A time is that of one operation in a queue of many, by the host's clock. A GPU repeats the queue
// as a graph, as it does a model's step.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <map>

#include "absl/strings/numbers.h"
#include "kernels/devices.h"
#include "tests/bench/dequantize_problem.h"
#include "tests/bench/rotation.h"
#include "tests/kernels/attention/latent_problem.h"
#include "tests/kernels/logits/logit_problems.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/recurrent/state_problems.h"

namespace bitsift {
namespace {

constexpr char kUsage[] =
    "kernel_bench [--device=auto|cpu|cuda[:N]] [--threads=N] [--once]\n"
    "             [--activations=int8|fp8] [--portable] [--deterministic] [--benchmark_...]\n"
    "  --once  runs each case a single time, for a profiler or a simulator\n";

// Enough operations that the one wait after them does not count.
constexpr int kQueuedOnAGpu = 64;

struct Options {
  std::string device = "auto";
  int threads = DefaultThreadCount();
  bool once = false;
  GpuOptions gpu;
};

struct Case {
  std::string name;
  int64_t bytes = 0;  // of the weights, cache or logits that it must read
  double flops = 0;
  std::string baseline;  // the name of the case to compare it with
  std::function<std::unique_ptr<Workload>(int copies)> make;
};

template <typename Problem>
auto Maker(Backend& backend, const auto& spec) {
  return [&backend, spec](int copies) -> std::unique_ptr<Workload> {
    return std::make_unique<Rotation<Problem>>(backend, spec, copies);
  };
}

// On a GPU, the formats of a shape follow its baseline.
void AddLinearCases(Backend& backend, std::vector<Case>& cases) {
  std::vector<LinearCase> specs = ModelSizedLinearCases();
  std::ranges::stable_sort(specs, {}, [](const LinearCase& spec) {
    return std::tuple(spec.name.substr(0, spec.name.find('_')), spec.tokens, spec.columns,
                      TotalRows(spec));
  });
  std::string last_baseline;
  for (const LinearCase& spec : specs) {
    const int64_t rows = TotalRows(spec);
    const double flops = 2.0 * spec.tokens * rows * spec.columns;
    const QuantFormat format = spec.matrices[0].format;
    std::string baseline = "linear/" + spec.name;
    baseline.replace(baseline.find(FormatName(format)), FormatName(format).size(), "cublaslt_bf16");
    if (!backend.device().shares_host_memory &&
        std::exchange(last_baseline, baseline) != baseline) {
      cases.push_back({baseline, 2 * rows * spec.columns, flops, "", [&backend, spec](int copies) {
                         return MakeCublasBaseline(backend, spec, copies);
                       }});
    }
    cases.push_back({"linear/" + spec.name, QuantMatrix::BytesOf(format, rows, spec.columns), flops,
                     baseline, Maker<LinearProblem>(backend, spec)});
  }
}

// Each state is read once and written once, and so are the rows of each token.
void AddStateCases(Backend& backend, std::vector<Case>& cases) {
  for (const ConvCase& spec : ModelSizedConvCases()) {
    const auto [channels, taps] = spec.shape;
    const int64_t sequences = std::ssize(spec.runs);
    const int64_t tokens = sequences * spec.runs[0].length;
    const int64_t rows = taps + 2 * sequences * (taps - 1) + tokens * (spec.gated ? 4 : 2);
    cases.push_back({"convolution/" + spec.name, 4 * rows * channels, 0, "",
                     Maker<ConvProblem>(backend, spec)});
  }
  for (const RecurrenceCase& spec : ModelSizedRecurrenceCases()) {
    const RecurrenceShape& shape = spec.shape;
    const int64_t state = shape.value_width() * shape.key_size;
    const int64_t sequences = std::ssize(spec.runs);
    const int64_t tokens = sequences * spec.runs[0].length;
    // Multiply-adds for each element: the decay, the update, and one or two products.
    const double operations = spec.rule == RecurrenceRule::kDelta ? 4 : 3;
    cases.push_back({"recurrence/" + spec.name,
                     8 * (sequences * state + tokens * (shape.key_width() + shape.value_width())),
                     2 * operations * tokens * state, "", Maker<RecurrenceProblem>(backend, spec)});
  }
}

double ScoresForAHead(const std::vector<RunCase>& runs) {
  double scores = 0;
  for (const RunCase& run : runs) scores += run.length * (run.position + (run.length + 1) / 2.0);
  return scores;
}

void AddLatentCases(Backend& backend, bool once, std::vector<Case>& cases) {
  for (LatentCase& spec : ModelSizedLatentCases()) {
    spec.empty_cache = once;
    const LatentShape& shape = spec.shape;
    const int64_t rows = int64_t{shape.heads} * (shape.key_size + shape.value_size);
    double products =
        ScoresForAHead(spec.runs) * shape.heads * (2 * shape.latent_size + shape.rope_size);
    for (const RunCase& run : spec.runs) products += 1.0 * run.length * rows * shape.latent_size;
    cases.push_back({"latent/" + spec.name,
                     PagesOf(spec.runs) * backend.LatentPageBytes(shape) +
                         QuantMatrix::BytesOf(spec.format, rows, shape.latent_size),
                     2 * products, "", Maker<LatentProblem>(backend, spec)});
  }
}

// Rescoring changes its logits, so each run makes them anew with the scan.
class SelectiveHeadWorkload final : public Workload {
 public:
  SelectiveHeadWorkload(Backend& backend, const RescoreCase& spec)
      : backend_(backend), problem_(backend, spec) {}

  void Run(int times) override {
    while (std::ssize(ops_) < int64_t{2} * times)
      ops_.insert(ops_.end(), {problem_.op().Scan(), problem_.op()});
    backend_.Replay(std::span(ops_).first(size_t{2} * times));
  }
  void Finish() override { Require(backend_.Finish()); }

 private:
  Backend& backend_;
  RescoreProblem problem_;
  std::vector<Op> ops_;
};

void AddSamplingCases(Backend& backend, std::vector<Case>& cases) {
  const auto bytes = [](const SampleCase& spec) {
    return int64_t{4} * spec.rows * spec.vocabulary;
  };
  for (const SampleCase& spec : ModelSizedSampleCases())
    cases.push_back(
        {"sample/" + spec.name, bytes(spec), 0, "", Maker<SampleProblem>(backend, spec)});
  for (const SampleCase& spec : ModelSizedShortlistCases()) {
    cases.push_back(
        {"shortlist/" + spec.name, bytes(spec), 0, "", Maker<ShortlistProblem>(backend, spec)});
    cases.push_back(
        {"logprobs/" + spec.name, bytes(spec), 0, "", Maker<LogprobsProblem>(backend, spec)});
  }
  for (const RescoreCase& spec : ModelSizedRescoreCases()) {
    cases.push_back({"selective/" + spec.name, spec.rows * spec.columns / 2, 0, "",
                     [&backend, spec](int /*copies*/) {
                       return std::make_unique<SelectiveHeadWorkload>(backend, spec);
                     }});
  }
}

std::vector<Case> AllCases(Backend& backend, bool once) {
  std::vector<Case> cases;
  AddLinearCases(backend, cases);
  for (const ExpertsCase& spec : ModelSizedExpertsCases()) {
    // Routes are random, so this many experts are visited on average.
    const double visited =
        spec.experts * (1 - std::pow(1 - 1.0 * spec.choices / spec.experts, spec.tokens));
    const int64_t bytes = spec.stacks() * QuantMatrix::BytesOf(spec.format, spec.size, spec.width);
    // One copy, as a layer of experts is large. The same few are visited in every run, so a
    // single token may find them in a cache.
    cases.push_back(
        {"experts/" + spec.name, static_cast<int64_t>(visited * bytes),
         2.0 * spec.stacks() * spec.tokens * spec.choices * spec.size * spec.width, "",
         [make = Maker<ExpertsProblem>(backend, spec)](int /*copies*/) { return make(1); }});
  }
  for (const auto& [name, side] : {std::pair{"smollm2_135m", 576}, {"llama3_8b", 4096}}) {
    cases.push_back({std::string("dequantize/") + name, DequantizeProblem::BytesMoved(side), 0, "",
                     Maker<DequantizeProblem>(backend, side)});
  }
  for (AttentionCase& spec : ModelSizedAttentionCases()) {
    spec.empty_cache = spec.empty_cache || once;
    const double scores = ScoresForAHead(spec.runs);
    cases.push_back({"attention/" + spec.name, PagesOf(spec.runs) * backend.KvPageBytes(spec.shape),
                     4 * scores * spec.shape.heads * spec.shape.head_size, "",
                     Maker<AttentionProblem>(backend, spec)});
  }
  AddStateCases(backend, cases);
  AddLatentCases(backend, once, cases);
  AddSamplingCases(backend, cases);
  return cases;
}

class Timer {
 public:
  Timer(bool on_gpu, bool once) : queued_(on_gpu && !once ? kQueuedOnAGpu : 1), once_(once) {}

  bool failed() const { return failed_; }

  void Time(benchmark::State& state, const Case& timed) {
    try {
      Prepare(timed);
      Measure(state, timed);
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
      failed_ = true;
    }
  }

 private:
  // Whole turns over the copies.
  int Queued() const { return RoundUp(queued_, copies_); }

  // The library calls a benchmark several times while it settles on a number of iterations.
  void Prepare(const Case& timed) {
    if (prepared_ == timed.name) return;
    prepared_.clear();
    workload_.reset();
    copies_ = once_ ? 1 : CopiesToRotate(timed.bytes, timed.flops);
    workload_ = timed.make(copies_);
    if (!once_) workload_->Run(Queued());
    workload_->Finish();
    prepared_ = timed.name;
  }

  void Measure(benchmark::State& state, const Case& timed) {
    const auto start = std::chrono::steady_clock::now();
    while (state.KeepRunningBatch(Queued())) {
      workload_->Run(Queued());
      workload_->Finish();
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    const double seconds = seconds_[timed.name] = elapsed.count() / state.iterations();
    state.counters["GB/s"] = timed.bytes / seconds / 1e9;
    if (timed.flops > 0) state.counters["TFLOP/s"] = timed.flops / seconds / 1e12;
    if (seconds_.contains(timed.baseline)) {
      state.counters["vs_cublaslt"] = seconds_[timed.baseline] / seconds;
    }
  }

  int queued_;
  int copies_ = 1;
  bool once_;
  bool failed_ = false;
  std::string prepared_;
  std::unique_ptr<Workload> workload_;
  std::map<std::string, double> seconds_;
};

absl::StatusOr<Options> ParseOptions(std::span<char*> arguments) {
  Options options;
  for (const std::string argument : arguments) {
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument == "--once") {
      options.once = true;
    } else if (argument == "--deterministic") {
      options.gpu.deterministic = true;
    } else if (argument == "--portable") {
      options.gpu.portable = true;
    } else if (argument == "--activations=int8" || argument == "--activations=fp8") {
      options.gpu.activations = value == "fp8" ? GemmType::kFp8 : GemmType::kInt8;
    } else if (argument.starts_with("--device=")) {
      options.device = value;
    } else if (!argument.starts_with("--threads=") || !absl::SimpleAtoi(value, &options.threads) ||
               options.threads < 1) {
      return Invalid("unexpected argument \"%s\". Usage:\n%s", argument, kUsage);
    }
  }
  return options;
}

absl::Status RunBenchmarks(std::span<char*> arguments) {
  ASSIGN_OR_RETURN(const Options options, ParseOptions(arguments));
  ASSIGN_OR_RETURN(const OpenedDevice opened,
                   OpenDevice(options.device, options.threads, options.gpu));
  const DeviceInfo device = opened.backend->device();
  benchmark::AddCustomContext("device", device.name + " (" + device.description + ")");

  Timer timer(!device.shares_host_memory, options.once);
  for (const Case& timed : AllCases(*opened.backend, options.once)) {
    auto* registered = benchmark::RegisterBenchmark(
        timed.name.c_str(), [&timer, timed](benchmark::State& state) { timer.Time(state, timed); });
    registered->UseRealTime()->Unit(benchmark::kMicrosecond);
    if (options.once) registered->Iterations(1);
  }
  if (benchmark::RunSpecifiedBenchmarks() == 0) return Invalid("no benchmark matches the filter");
  return timer.failed() ? absl::InternalError("a benchmark failed") : absl::OkStatus();
}

}  // namespace
}  // namespace bitsift

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, [] { std::cout << bitsift::kUsage; });
  const absl::Status status = bitsift::RunBenchmarks({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << "kernel_bench: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
