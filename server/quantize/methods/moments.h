// All that the methods need to know of a matrix's inputs, summed on the device.
#pragma once

#include <vector>

#include "server/quantize/run/workbench.h"

namespace bitsift::quantizer {

// Weighted means over tokens. x is a token's input in the quantized model, and its miss is how far
// that model falls short of the original there: in the input itself, or in the matrix's output.
struct Moments {
  int64_t tokens = 0;  // if 0, all the rest is empty
  Row mean;
  Matrix hessian;  // of x^T x
  Row miss_mean;
  Matrix cross;  // of miss^T x
  Row peak;      // the largest magnitude of each weighted input
};

class MomentSum {
 public:
  MomentSum(Workbench& bench, int64_t inputs, int64_t misses);

  // A row for each token. It counts as the square of its weight, or once if there are none.
  void Add(const Matrix& inputs, const Matrix& misses, const Row& weights = {});

  absl::StatusOr<Moments> Finish() &&;

 private:
  absl::Status Flush();

  Workbench& bench_;
  int64_t inputs_;
  int64_t tokens_ = 0;
  // A column for each token: its inputs, a constant that yields the means, and its misses.
  Matrix chunk_;
  int64_t filled_ = 0;
  Row peak_;
  Buffer device_chunk_;
  // Each band of inputs, times the rows of the chunk from its own on. The rest is symmetry.
  std::vector<Buffer> bands_;
  absl::Status status_;
};

}  // namespace bitsift::quantizer
