#include "kernels/weights.h"

#include <algorithm>

namespace bitsift {

Weights::Weights(std::span<const QuantMatrix* const> slices)
    : format_(slices[0]->format()),
      rows_(slices[0]->rows()),
      columns_(slices[0]->columns()),
      slices_(static_cast<int>(slices.size())) {
  const auto is_direct = [](const QuantMatrix* slice) { return slice->input_map().empty(); };
  if (std::ranges::all_of(slices, is_direct)) return;
  for (const QuantMatrix* slice : slices) input_maps_.push_back(slice->input_map());
}

}  // namespace bitsift
