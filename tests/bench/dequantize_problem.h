#pragma once

#include <memory>
#include <numeric>
#include <vector>

#include "tests/kernels/problems.h"

namespace bitsift {

// Turns every slice of an FP8 stack into bf16, the last first.
class DequantizeProblem {
 public:
  static constexpr QuantFormat kFormat{Codec::kFp8, 128};
  static constexpr int kSlices = 8;

  DequantizeProblem(Backend& backend, int64_t side)
      : data_(backend), stack_(PackStack(backend, RandomSlices(kFormat, kSlices, side, side, 1))) {
    std::vector<int32_t> indexes(kSlices);
    std::iota(indexes.rbegin(), indexes.rend(), 0);
    op_ = {stack_.get(),
           kSlices,
           data_.Put(indexes),
           Codec::kBf16,
           data_.Put(std::vector<uint16_t>(kSlices * side * side)),
           data_.Put(std::vector{0})};
  }

  static int64_t BytesMoved(int64_t side) {
    return kSlices * (QuantMatrix::BytesOf(kFormat, side, side) + 2 * side * side);
  }
  const DequantizeOp& op() const { return op_; }

 private:
  DeviceData data_;
  std::unique_ptr<Weights> stack_;
  DequantizeOp op_;
};

}  // namespace bitsift
