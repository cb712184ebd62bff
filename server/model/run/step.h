// What the engine needs of a model: to run steps over KV pages that the engine hands out.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/operations.h"

namespace bitsift {

inline constexpr int kMaxAllowedTokens = 1 << 15;
inline constexpr int kMaxBiases = 1024;
inline constexpr int kMaxAlternatives = 20;

// The likeliest tokens at a sample, in no order. A smaller vocabulary leaves the rest impossible.
using Alternatives = std::array<TokenLogprob, kMaxAlternatives>;

// One step's work, as flat arrays that keep their capacity from step to step.
struct StepPlan {
  // A sequence's part: `length` consecutive tokens, the first at `position`.
  struct Run {
    int32_t position = 0;
    int32_t length = 0;
    Precision precision = Precision::kFull;
    // These three, unless empty, steer the one sample of the run that is not forced.
    // The only tokens that it may be: ascending, and at most kMaxAllowedTokens.
    std::span<const int32_t> allowed_tokens;
    // The same as MaskOp takes it, in place of a long list.
    std::span<const uint32_t> mask;
    std::span<const LogitBias> biases;  // at most kMaxBiases, of distinct tokens
    bool wants_alternatives = false;    // for its samples, which must want their log-probability
    // Whether it takes LongRoPE's short factors, as its cached keys did. It then ends within
    // StepLimits::short_context.
    bool short_rope = false;
  };

  std::vector<Run> runs;
  // All runs' tokens, in order. One that the previous step samples is a PendingToken.
  std::vector<int32_t> tokens;
  // Each run's page table, in order: exactly the pages up to that of its last token.
  std::vector<int32_t> pages;
  // For each sample: the index in `tokens` of the token that it follows, and how to pick it. A
  // step has at most StepLimits::tokens samples, and may have none.
  std::vector<int32_t> sample_tokens;
  std::vector<SampleRequest> samples;
  // For checks: every sample that can use the selective head does, whether or not that pays.
  bool always_scans = false;
};

// Fixed when a model is loaded.
struct StepLimits {
  int tokens = 0;      // in a step; at least `sequences`
  int sequences = 0;   // in a step
  int context = 0;     // positions in a sequence
  int pages = 0;       // in the KV cache; enough for one sequence of `context` tokens
  int vocabulary = 0;  // token ids are below this
  // Whether Submit returns before the step is done, so that planning one ahead hides the host.
  bool asynchronous = false;
  Codec codec = Codec::kF32;  // of the layers. Only with kInt4Plus4 may a run be coarse.
  // If not 0, LongRoPE turns all the keys of a sequence by other angles once it is longer than
  // this.
  int short_context = 0;
};

// One thread at a time may use it.
class StepRunner {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  virtual ~StepRunner() = default;

  virtual const StepLimits& limits() const = 0;

  // Queues a step of at least one token. Steps run in order. The plan is not needed afterwards.
  virtual void Submit(const StepPlan& plan) = 0;

  // Waits for the oldest step in flight, and returns a result for each of its samples, valid until
  // the next Submit or Collect. An error is the device's, and final.
  virtual absl::StatusOr<std::span<const SampleResult>> Collect() = 0;

  // For each of those samples, if a run of the step wanted them, and otherwise empty.
  virtual std::span<const Alternatives> alternatives() const { return {}; }

  // The bytes of packed weights that all steps so far have needed.
  virtual int64_t decoded_bytes() const { return 0; }
};

}  // namespace bitsift
