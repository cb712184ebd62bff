// The search for the highest rate within a latency target.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "clients/cpp/loadtest/results.h"

namespace bitsift {

inline constexpr double kMaxRate = 100'000;

// Limits on one percentile of each latency. 0 is no limit.
struct Target {
  int percentile = 99;
  double ttft_ms = 1000;
  double itl_ms = 0;
  double total_ms = 0;
};

struct Latency {
  const char* key;
  const char* name;
  Histogram Results::* times;
  double Target::* limit;
};

inline constexpr Latency kLatencies[] = {
    {"ttft_ms", "first token", &Results::ttft, &Target::ttft_ms},
    {"itl_ms", "inter-token", &Results::itl, &Target::itl_ms},
    {"total_ms", "total", &Results::total, &Target::total_ms},
};

// "p99 first token ≤ 500 ms, inter-token ≤ 50 ms".
std::string DescribeTarget(const Target& target);

// How a run missed the target, in a few words; empty if it did not.
std::string FindMiss(const Results& results, const Target& target);

struct Step {
  double rate = 0;
  Results results;
  std::string miss;
};

// The step with the highest rate that met the target, or null.
const Step* BestStep(std::span<const Step> steps);

struct SearchLimits {
  double first_rate = 1;
  double least_rate = 0;
  int steps = 16;
};

// Doubles or halves the rate until one step has met the target and one has missed it, then bisects
// until the two are within 5%. Gives nothing when the search is over.
std::optional<double> NextRate(std::span<const Step> steps, const SearchLimits& limits);

// What was tested, for the reports.
struct Subject {
  std::string server;
  std::string model;
  std::string format;
  std::string device;
  std::string workload;  // in words
  uint64_t seed = 0;
};

struct Sweep {
  Subject subject;
  Target target;
  double step_seconds = 0;
  std::vector<Step> steps;  // in the order in which they ran
  bool interrupted = false;
};

// One sentence: the highest rate, and whether the search found where the target is missed.
std::string Conclude(const Sweep& sweep);

}  // namespace bitsift
