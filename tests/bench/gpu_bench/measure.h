// Timing work, and comparing results.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "base/json.h"
#include "tests/bench/workload.h"

namespace bitsift::bench {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

// What one run of a workload must do.
struct Work {
  int64_t bytes = 0;
  double flops = 0;
};

// Gives the median, least and most microseconds of a run, the rates of `work`, and the kernels of
// one run. It times whole turns over `copies` for about `seconds`. With 0 seconds the workload runs
// once, between the profiler's start and stop.
Json Time(Workload& workload, const Work& work, int copies, double seconds);

double Median(std::vector<double> values);

// For each row of `width` values, the norm of its difference over the norm of what was expected.
// NaN counts as infinity.
std::vector<double> RowErrors(std::span<const float> actual, std::span<const float> expected,
                              int64_t width);

}  // namespace bitsift::bench
