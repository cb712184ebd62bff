#pragma once

#include <cstdint>
#include <span>

#include "server/model/model.h"

namespace bitsift::cli {

// Scales and row factors count too.
inline double BitsPerWeight(int64_t bytes, int64_t parameters) { return 8.0 * bytes / parameters; }

// Prints a line for each group of tensors that differ only in the numbers in their names.
void PrintTensorTable(std::span<const model::TensorSummary> tensors);

}  // namespace bitsift::cli
