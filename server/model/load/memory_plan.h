// Divides a model's budget between scratch memory and the KV cache, at load.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/model/checks/precisions.h"
#include "server/model/load/memory_budget.h"
#include "server/model/load/state_layout.h"
#include "server/model/run/forward.h"

namespace bitsift::model {

// All the device memory that a model will use besides its weights.
struct MemoryPlan {
  StepLimits limits;
  ForwardLimits forward;
  StateLayout state;
  int padding_pages = 0;  // after those of each pool, for the sequences that pad a step

  int64_t scratch_bytes = 0;  // with the back end's own, its driver's, and the RoPE tables
  int64_t cache_bytes = 0;    // with the token history
  bool fits_replacement = false;
};

// The bytes of token history in a page.
inline constexpr int64_t kHistoryPageBytes = kPageTokens * sizeof(int32_t);

// Of a step's samples, after a running count of the rows that the head has rescored.
inline int64_t SampleBytes(const StepLimits& limits) {
  return int64_t{sizeof(SampleResult)} * (limits.tokens + 1);
}

// Planning needs no weights and allocates nothing, so a model that cannot fit can fail at once.
// Also checks the options.
absl::StatusOr<MemoryPlan> PlanMemory(const ModelSpec& model, const MemoryBudget& budget,
                                      const Precisions& precisions, const ModelOptions& options,
                                      const Backend& backend);

}  // namespace bitsift::model
