// How `inspect` says whether a model fits.
#pragma once

#include "base/json.h"
#include "server/model/fit/fit.h"

namespace bitsift::cli {

// A failed `answer` is shown as the reason why the model does not fit.
void PrintFit(const model::FitQuestion& question, const absl::StatusOr<model::Fit>& answer,
              const DeviceInfo& device);

// Members of the report.
OrderedJson FitAsJson(const model::FitQuestion& question, const absl::StatusOr<model::Fit>& answer,
                      const DeviceInfo& device);

}  // namespace bitsift::cli
