// The memory plan that a load would make, by the load's own steps, but with no weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/fit/outline.h"
#include "server/model/load/memory_budget.h"

namespace bitsift::model {

struct Forecast {
  // As ModelInfo::device_bytes.
  int64_t total_bytes() const { return weight_bytes + scratch_bytes + cache_bytes; }

  int64_t weight_bytes = 0;    // on the device, with any drafter and copy of the head
  int64_t optional_bytes = 0;  // of those, what gives way when memory is short
  int64_t scratch_bytes = 0;
  int64_t cache_bytes = 0;
  int context = 0;
  int64_t sequence_bytes = 0;      // of the cache, for one sequence of that context
  int sequences = 0;               // of that context, that can run at once
  std::vector<std::string> notes;  // on what gives way
};

// Fails as the load would if the model does not fit. The outline must be of the same options.
//
// It takes the KV cache to have the type that was asked for. Only a model's weights can show that
// some layers need a wider one.
absl::StatusOr<Forecast> ForecastLoad(const ModelOutline& outline, const ModelOptions& options,
                                      const FreeMemory& memory, const Backend& backend);

}  // namespace bitsift::model
