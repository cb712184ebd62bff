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
struct LatencyTarget {
  int percentile = 99;
  double ttft_ms = 1000;
  double itl_ms = 0;
  double total_ms = 0;
};

struct Latency {
  const char* key;
  const char* name;
  Histogram LoadResults::* times;
  double LatencyTarget::* limit;
};

inline constexpr Latency kLatencies[] = {
    {"ttft_ms", "first token", &LoadResults::ttft, &LatencyTarget::ttft_ms},
    {"itl_ms", "inter-token", &LoadResults::itl, &LatencyTarget::itl_ms},
    {"total_ms", "total", &LoadResults::total, &LatencyTarget::total_ms},
};

// "p99 first token ≤ 500 ms, inter-token ≤ 50 ms".
std::string DescribeTarget(const LatencyTarget& target);

// How a run missed the target, in a few words; empty if it did not.
std::string FindMiss(const LoadResults& results, const LatencyTarget& target);

struct SweepStep {
  double rate = 0;
  LoadResults results;
  std::string miss;
};

// The step with the highest rate that met the target, or null.
const SweepStep* BestStep(std::span<const SweepStep> steps);

struct SearchLimits {
  double first_rate = 1;
  double least_rate = 0;
  int steps = 16;
};

// Doubles or halves the rate until one step has met the target and one has missed it, then bisects
// until the two are within 5%. Gives nothing when the search is over.
std::optional<double> NextRate(std::span<const SweepStep> steps, const SearchLimits& limits);

// What was tested, for the reports.
struct TestSubject {
  // What a rate or a concurrency counts.
  const char* Unit() const { return replays_chats ? "chat" : "request"; }

  std::string server;
  std::string model;
  std::string format;  // this and the device are empty if the server does not say
  std::string device;
  std::string workload;  // in words
  uint64_t seed = 0;
  bool replays_chats = false;
};

struct Sweep {
  TestSubject subject;
  LatencyTarget target;
  double step_seconds = 0;
  std::vector<SweepStep> steps;  // in the order in which they ran
  bool interrupted = false;
};

// One sentence: the highest rate, and whether the search found where the target is missed.
std::string Conclude(const Sweep& sweep);

}  // namespace bitsift
