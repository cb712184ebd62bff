#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quant/quant_matrix.h"

namespace bitsift {

// A stack of matrices of one format and shape on a device, in the order that the device's kernels
// read. Made by Backend::Pack. Operations that take no index of a slice need a stack of one.
class Weights {
 public:
  explicit Weights(std::span<const QuantMatrix* const> slices);
  // A shape with no data, for Backend::Reserve and ScratchBytes. No operation may run on it.
  Weights(QuantFormat format, int64_t rows, int64_t columns, int slices)
      : format_(format), rows_(rows), columns_(columns), slices_(slices) {}
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  virtual ~Weights() = default;

  QuantFormat format() const { return format_; }
  int64_t rows() const { return rows_; }  // of a slice
  int64_t columns() const { return columns_; }
  int slices() const { return slices_; }

  // In host memory: an input map for each slice, or none if all would be empty.
  const std::vector<InputMap>& input_maps() const { return input_maps_; }

 private:
  QuantFormat format_;
  int64_t rows_;
  int64_t columns_;
  int slices_;
  std::vector<InputMap> input_maps_;
};

}  // namespace bitsift
