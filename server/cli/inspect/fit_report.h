// How `inspect` says whether a model fits.
#pragma once

#include "base/json.h"
#include "server/model/fit/fit.h"

namespace bitsift::cli {

void PrintFit(const model::FitQuestion& question, const model::Fit& fit, const DeviceInfo& device);

// Members of the report.
OrderedJson FitAsJson(const model::FitQuestion& question, const model::Fit& fit,
                      const DeviceInfo& device);

}  // namespace bitsift::cli
