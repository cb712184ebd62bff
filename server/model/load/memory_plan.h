// Divides a model's budget between scratch memory and the KV cache, at load.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/model/checks/precisions.h"
#include "server/model/load/memory_budget.h"
#include "server/model/load/state_layout.h"
#include "server/model/run/forward.h"

namespace bitsift::model {

// The sizes of one runner's arrays.
struct RunnerPlan {
  StepLimits limits;
  ForwardLimits forward;
  StateLayout state;
  int padding_pages = 0;          // after those of each pool, for the sequences that pad a step
  int64_t hidden_page_bytes = 0;  // of the hidden states that go with each page of token history
};

// All the device memory that a model and its drafter will use besides their weights.
struct MemoryPlan {
  RunnerPlan model;
  std::optional<RunnerPlan> drafter;

  int64_t scratch_bytes = 0;   // with the back end's own, its driver's, and the RoPE tables
  int64_t cache_bytes = 0;     // with the token history and any hidden states
  int64_t sequence_bytes = 0;  // of the cache, for one sequence of the whole context
  bool fits_replacement = false;
};

struct ModelToPlan {
  const ModelSpec& spec;
  const Precisions& precisions;
};

// The bytes of token history in a page.
inline constexpr int64_t kHistoryPageBytes = kPageTokens * sizeof(int32_t);

// Of a step's samples, after a running count of the rows that the head has rescored.
inline int64_t SampleBytes(const StepLimits& limits) {
  return int64_t{sizeof(SampleResult)} * (limits.tokens + 1);
}

// Of the longest probe that ChoosePrecisions may run, where it is longer than a step. The back
// end's scratch memory serves it whether it runs or not, so that the plan does not depend on the
// weights.
std::optional<ForwardLimits> LongProbeLimits(const ModelSpec& model, const ModelOptions& options,
                                             const DeviceInfo& device);

// Planning needs no weights and allocates nothing, so a model that cannot fit can fail at once.
// Also checks the options.
//
// A drafter, which is a draft model or an MTP head, gets pages for as many tokens as its model. It
// has that model's context, or its own if that is shorter. The budget counts the weights of both.
absl::StatusOr<MemoryPlan> PlanMemory(ModelToPlan model, std::optional<ModelToPlan> drafter,
                                      const MemoryBudget& budget, const ModelOptions& options,
                                      const Backend& backend);

}  // namespace bitsift::model
