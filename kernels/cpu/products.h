// Cuts products into tiles for the threads.
#pragma once

#include <vector>

#include "kernels/cpu/workers.h"

namespace bitsift::cpu {

// Neighbouring tokens of a product that use the same slice of its matrices.
struct TokenGroup {
  int slice = 0;
  int first_token = 0;
  int tokens = 0;
  int coarse_tokens = 0;
};

class Products {
 public:
  explicit Products(Workers& workers) : workers_(workers) {}

  absl::StatusOr<int64_t> Reserve(const Limits& limits);

  // The groups cover the operation's tokens, and stand in for its `coarse_tokens`.
  void Linear(const LinearOp& op, std::span<const TokenGroup> groups);
  void ChosenRows(const ChosenRowsOp& op);

  // The result is valid until the next product. With `keep_floats`, it has the inputs as floats
  // whatever the codec.
  LinearWork PrepareInputs(const LinearOp& op, std::span<const TokenGroup> groups,
                           bool keep_floats = false);

 private:
  Workers& workers_;
  int64_t parts_ = 1;  // of a token in the integer inputs
  Buffer float_inputs_;
  Buffer integer_inputs_;
  Buffer remainders_;
  Buffer outlier_blocks_;
  std::vector<LinearTile> passes_;
};

}  // namespace bitsift::cpu
