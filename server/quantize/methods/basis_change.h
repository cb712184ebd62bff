// How the methods have changed the basis of one matrix. Whatever rotates, rescales or prunes a
// matrix notes that here, or the folder's record of its basis would be false.
#pragma once

#include <memory>
#include <optional>

#include "server/checkpoint/basis/basis.h"
#include "server/quantize/methods/algebra.h"

namespace bitsift::quantizer {

struct BasisChange {
  checkpoint::BasisSteps inputs;

  // The outputs' changes apply in this order. They are not yet steps, because a stored tensor may
  // interleave the rows of several matrices.
  std::optional<checkpoint::BasisStep>
      output_rotation;   // with every block that turns in its `indexes`
  Indexes kept_outputs;  // empty: all
  Row output_divisors;   // of the last outputs
};

// kScale or kFoldBias.
inline std::shared_ptr<const checkpoint::BasisStep> StepOfValues(checkpoint::BasisStep::Kind kind,
                                                                 const Row& values) {
  return std::make_shared<const checkpoint::BasisStep>(
      checkpoint::BasisStep{.kind = kind, .values = {values.begin(), values.end()}});
}

inline std::shared_ptr<const checkpoint::BasisStep> KeepStep(Indexes kept) {
  return std::make_shared<const checkpoint::BasisStep>(checkpoint::BasisStep{
      .kind = checkpoint::BasisStep::Kind::kKeep, .indexes = std::move(kept)});
}

}  // namespace bitsift::quantizer
