// From the changes that the methods noted in some modules to the record in their shard.
#pragma once

#include <vector>

#include "server/checkpoint/basis/basis.h"
#include "server/quantize/run/host_model.h"

namespace bitsift::quantizer {

// `before` and `after` describe `modules` in the source model and in the new one. `source` is the
// source's own record, if it has one: its steps come first, so the result starts from its original.
absl::StatusOr<checkpoint::TensorBases> DescribeBases(const std::vector<model::ModuleSpec>& before,
                                                      const std::vector<model::ModuleSpec>& after,
                                                      const HostModules& modules,
                                                      const checkpoint::TensorBases& source);

}  // namespace bitsift::quantizer
