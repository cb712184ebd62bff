#include "kernels/backend.h"

#include <algorithm>
#include <array>
#include <limits>
#include <ranges>

#include "base/status.h"

namespace bitsift {
namespace {

absl::Status CheckInputMap(const QuantMatrix& matrix) {
  const InputMap& map = matrix.input_map();
  if (map.empty()) return absl::OkStatus();
  if (!IsQuantized(matrix.format().codec)) return Invalid("an unquantized matrix has no input map");
  std::vector<int32_t> sorted = map.order;
  std::ranges::sort(sorted);
  if (!sorted.empty() && !std::ranges::equal(sorted, std::views::iota(0L, matrix.columns()))) {
    return Invalid("an input map's order must name each of %d inputs once", matrix.columns());
  }
  if (!map.scales.empty() && std::ssize(map.scales) != matrix.columns()) {
    return Invalid("an input map needs %d scales, but has %d", matrix.columns(), map.scales.size());
  }
  return absl::OkStatus();
}

}  // namespace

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
  RETURN_IF_ERROR(CheckFormat(first.format()));
  for (const QuantMatrix* slice : slices) {
    RETURN_IF_ERROR(CheckInputMap(*slice));
    if (slice->format() != first.format() || slice->rows() != first.rows() ||
        slice->columns() != first.columns()) {
      return Invalid("the slices of a stack must be alike, but one is %s and another %s",
                     describe(&first), describe(slice));
    }
  }
  return PackSlices(slices, residence);
}

}  // namespace bitsift
