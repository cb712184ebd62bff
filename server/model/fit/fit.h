// Whether a model fits in some memory as it is asked for, and if not, which flags would make it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/fit/forecast.h"

namespace bitsift::model {

// A model fits if its load leaves room for one sequence of the order's context, or of the model's
// own if the order has none.
struct FitQuestion {
  ModelOrder order;
  bool whole_batch = false;  // asks for room for `max_batch` such sequences, and not just one
  FreeMemory memory;
};

struct Remedy {
  std::vector<std::string> flags;  // of `serve`, each followed by its value
  Forecast load;                   // with them
};

struct Fit {
  bool fits = false;
  // The load if it fits. Otherwise the one that would hold what was asked for, in any memory.
  Forecast total;
  // What a load would do in this memory. It may hold less than was asked for, or fail.
  absl::StatusOr<Forecast> load;
  // If it does not fit: other flags, with any one set of which it does.
  std::vector<Remedy> remedies;
};

// Fails if the model could not load in any memory.
absl::StatusOr<Fit> AssessFit(const FitQuestion& question, const Backend& backend);

}  // namespace bitsift::model
