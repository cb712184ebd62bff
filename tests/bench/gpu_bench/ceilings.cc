#include <bit>
#include <functional>
#include <map>

#include "kernels/cuda/runtime/graph.h"
#include "tests/bench/gpu_bench/ceiling_kernels.h"
#include "tests/bench/gpu_bench/kinds.h"
#include "tests/bench/gpu_bench/measure.h"
#include "tests/bench/gpu_bench/specs.h"
#include "tests/kernels/device_data.h"

namespace bitsift::bench {
namespace {

cudaDeviceProp Properties() {
  cudaDeviceProp properties{};
  Require(gpu::CudaStatus(cudaGetDeviceProperties(&properties, 0), "querying the GPU"));
  return properties;
}

// A stream of its own, with linked lines of memory and one word that starts at zero.
class Probe final : public Workload {
 public:
  explicit Probe(int64_t bytes = 0) {
    queue_.multiprocessors = Properties().multiProcessorCount;
    Require(gpu::CudaStatus(cudaStreamCreate(&queue_.stream), "creating a stream"));
    const unsigned lines = std::bit_ceil<unsigned>(CeilDiv(bytes, kLineWords * sizeof(unsigned)));
    words_ = memory_.Allocate<unsigned>(int64_t{lines} * kLineWords);
    word_ = memory_.AllocateZeros(queue_, 1);
    Require(memory_.status());
    LaunchLinkLines(queue_, words_, lines);
  }

  ~Probe() override { cudaStreamDestroy(queue_.stream); }

  gpu::Queue& queue() { return queue_; }
  const unsigned* words() const { return words_; }
  unsigned* word() const { return word_; }

  Json Measure(const Json& spec, const Work& work, std::function<void()> launch) {
    launch_ = std::move(launch);
    return Time(*this, work, 1, spec.at("seconds"));
  }

  // For a kernel that does one thing spec["count"] times in a row.
  Json MeasureEach(const Json& spec, std::function<void()> launch) {
    Json result = Measure(spec, {}, std::move(launch));
    result["ns"] = 1e3 * result["us"].get<double>() / spec.at("count").get<int>();
    return result;
  }

  void Run(int times) override {
    const auto work = [&] {
      for (int i = 0; i < times; ++i) launch_();
    };
    if (!graphs_.contains(times)) Require(graphs_[times].Capture(queue_, work));
    if (!graphs_[times].Launch(queue_)) throw std::runtime_error("a graph could not be launched");
  }

  void Finish() override {
    Require(gpu::CudaStatus(cudaGetLastError(), "starting a kernel"));
    Require(gpu::CudaStatus(cudaStreamSynchronize(queue_.stream), "running a kernel"));
  }

 private:
  gpu::Queue queue_;
  gpu::DeviceArrays memory_;
  std::map<int, gpu::Graph> graphs_;  // by their number of runs
  unsigned* words_ = nullptr;
  unsigned* word_ = nullptr;
  std::function<void()> launch_;
};

}  // namespace

Json DescribeDevice(const Json& spec) {
  const std::string description = OpenGpu(spec.at("gpu"))->device().description;
  const cudaDeviceProp properties = Properties();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {{"description", description},
          {"architecture", 10 * properties.major + properties.minor},
          {"multiprocessors", properties.multiProcessorCount},
          {"memory_bytes", properties.totalGlobalMem},
          {"l2_bytes", properties.l2CacheSize},
          {"driver_cuda_version", driver}};
}

Json MeasureRead(const Json& spec) {
  const int64_t bytes = spec.at("bytes");
  Probe probe(bytes);
  const int blocks = spec.at("blocks_per_multiprocessor");
  Reading reading{.blocks = blocks * probe.queue().multiprocessors,
                  .loads = spec.at("loads"),
                  .rounds = 1,
                  .passes = spec.at("passes")};
  reading.rounds = bytes / reading.pass_bytes();
  if (reading.rounds == 0) return {{"skipped", "there are more bytes in flight than to read"}};
  Json result = probe.Measure(spec, {.bytes = reading.pass_bytes() * reading.passes}, [&] {
    LaunchRead(probe.queue(), probe.words(), reading, probe.word());
  });
  result["bytes_in_flight_per_multiprocessor"] = blocks * kReadThreads * reading.loads * kLoadBytes;
  return result;
}

Json MeasureLatency(const Json& spec) {
  Probe probe(spec.at("bytes").get<int64_t>());
  const int hops = spec.at("count");
  return probe.MeasureEach(spec,
                           [&] { LaunchChase(probe.queue(), probe.words(), hops, probe.word()); });
}

Json MeasureLaunch(const Json& spec) {
  const bool dependent = spec.at("dependent");
  if (dependent && Properties().major < 9) return {{"skipped", "dependent launch needs sm_90"}};
  Probe probe;
  probe.queue().uses.dependent_launch = dependent;
  return probe.Measure(spec, {}, [&] { LaunchEmpty(probe.queue()); });
}

Json MeasureSynchronization(const Json& spec) {
  Probe probe;
  const auto launch = spec.at("atomic") ? LaunchAtomics : LaunchFences;
  const int count = spec.at("count");
  return probe.MeasureEach(spec, [&] { launch(probe.queue(), probe.word(), count); });
}

}  // namespace bitsift::bench
