// Measures what rounding the head costs. A folder stores neither the mean row nor the bias with
// which a load mends a head that is hard to round.
#pragma once

#include "server/quantize/run/workbench.h"

namespace bitsift::quantizer {

// The median KL divergence from the original, over a few seeded tokens, with that one change.
absl::StatusOr<double> HeadRoundingDivergence(const HostModel& model, QuantFormat format,
                                              Workbench& bench);

}  // namespace bitsift::quantizer
