#include "tests/bench/gpu_bench/measure.h"

#include <cuda_profiler_api.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "tests/bench/gpu_bench/launch_log.h"

namespace bitsift::bench {
namespace {

double TimeQueue(Workload& workload, int runs) {
  const Stopwatch watch;
  workload.Run(runs);
  workload.Finish();
  return watch.seconds();
}

// Enough runs that the one wait after them does not count.
int QueueLength(Workload& workload, int copies) {
  constexpr double kLeastSeconds = 2e-3;
  constexpr int kMostRuns = 1024;
  for (int runs = copies;; runs *= 4) {
    // The first queue of a length is captured as a graph.
    TimeQueue(workload, runs);
    if (runs >= kMostRuns || TimeQueue(workload, runs) >= kLeastSeconds) return runs;
  }
}

}  // namespace

Json Time(Workload& workload, const Work& work, int copies, double seconds) {
  std::vector<double> times;
  Json result;
  workload.Finish();
  if (seconds == 0) cudaProfilerStart();
  result["launches"] = LaunchesOf([&] { times.push_back(TimeQueue(workload, 1)); });
  if (seconds == 0) {
    cudaProfilerStop();
  } else {
    constexpr size_t kLeastTimes = 3;
    const int runs = QueueLength(workload, copies);
    times.clear();
    for (const Stopwatch watch; times.size() < kLeastTimes || watch.seconds() < seconds;)
      times.push_back(TimeQueue(workload, runs) / runs);
  }
  const double median = Median(times);
  result["us"] = 1e6 * median;
  result["least_us"] = 1e6 * std::ranges::min(times);
  result["most_us"] = 1e6 * std::ranges::max(times);
  if (work.bytes > 0) result["gb_per_s"] = work.bytes / median / 1e9;
  if (work.flops > 0) result["tflop_per_s"] = work.flops / median / 1e12;
  return result;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::vector<double> RowErrors(std::span<const float> actual, std::span<const float> expected,
                              int64_t width) {
  std::vector<double> errors;
  for (size_t first = 0; first < expected.size(); first += width) {
    double differences = 0;
    double squares = 0;
    for (size_t i = first; i < first + width; ++i) {
      const double difference = double{actual[i]} - expected[i];
      differences += difference * difference;
      squares += double{expected[i]} * expected[i];
    }
    const double error = std::sqrt(differences / squares);
    errors.push_back(std::isnan(error) ? std::numeric_limits<double>::infinity() : error);
  }
  return errors;
}

}  // namespace bitsift::bench
