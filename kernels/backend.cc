#include "kernels/backend.h"

#include <array>
#include <limits>

#include "base/status.h"

namespace bitsift {

absl::StatusOr<std::unique_ptr<Weights>> Backend::Pack(const QuantMatrix& matrix) {
  return Pack(std::array{&matrix});
}

absl::StatusOr<std::unique_ptr<Weights>> Backend::Pack(std::span<const QuantMatrix* const> slices,
                                                       Residence residence) {
  if (slices.empty() || slices.size() > std::numeric_limits<int>::max()) {
    return Invalid("a stack has from 1 to 2^31 - 1 slices, but this has %d", slices.size());
  }
  const auto describe = [](const QuantMatrix* matrix) {
    return absl::StrFormat("%d x %d of %s", matrix->rows(), matrix->columns(),
                           FormatName(matrix->format()));
  };
  const QuantMatrix& first = *slices[0];
  if (first.rows() < 1 || first.columns() < 1) {
    return Invalid("a matrix must not be empty, but is %s", describe(&first));
  }
  for (const QuantMatrix* slice : slices) {
    if (slice->format() != first.format() || slice->rows() != first.rows() ||
        slice->columns() != first.columns()) {
      return Invalid("the slices of a stack must be alike, but one is %s and another %s",
                     describe(&first), describe(slice));
    }
  }
  return PackSlices(slices, residence);
}

}  // namespace bitsift
