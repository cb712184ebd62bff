// Operations that copy rows of weights, or pass over rows of activations.
#pragma once

#include <cstdint>

#include "kernels/ops/common.h"
#include "kernels/quant/codec.h"
#include "kernels/weights.h"

namespace bitsift {

// Decodes the chosen rows of a table, and no others.
struct GatherRowsOp {
  const Weights* table = nullptr;
  int count = 0;
  const int32_t* indexes = nullptr;  // [count], each below table->rows()
  bool accumulate = false;           // add to `output`
  float* output = nullptr;           // [count][table->columns()]
  float scale = 1;                   // of the decoded rows
  int coarse_count = 0;              // the first rows, which are decoded at Precision::kCoarse

  bool operator==(const GatherRowsOp&) const = default;
};

// Decodes the chosen slices of a stack, and no others, in one launch. Each value is what
// QuantMatrix::DecodeRow gives, rounded to the nearest of the output's type. It needs no Reserve.
struct DequantizeOp {
  const Weights* stack = nullptr;
  int count = 0;
  const int32_t* indexes = nullptr;  // [count], in any order, with repeats
  Codec type = Codec::kF32;          // of the output: kF32, kF16 or kBf16
  void* output = nullptr;            // [count][stack->rows()][stack->columns()]
  // Rises by one for each index that names no slice. Such an index's output is left as it was.
  int32_t* rejected = nullptr;

  bool operator==(const DequantizeOp&) const = default;
};

// Moves the chosen rows of an array to its start.
struct KeepRowsOp {
  int count = 0;
  int64_t width = 0;
  const int32_t* indexes = nullptr;  // [count], ascending
  float* values = nullptr;           // [any][width]

  bool operator==(const KeepRowsOp&) const = default;
};

inline constexpr int32_t kNoRow = -1;

// Copies rows from one array to another: a gather, a scatter, or a part of a concatenation.
struct CopyRowsOp {
  int count = 0;
  int64_t width = 0;
  const float* from = nullptr;         // [any][width]
  const int32_t* from_rows = nullptr;  // [count]; if null, the first rows
  float* to = nullptr;                 // [any][to_stride], apart from `from`
  const int32_t* to_rows = nullptr;    // likewise. They are distinct, but kNoRow skips its copy.
  int64_t to_stride = 0;

  [[gnu::always_inline]] constexpr const float* Source(int i) const {
    return from + (from_rows != nullptr ? from_rows[i] : i) * width;
  }
  // Null for a copy that is skipped.
  [[gnu::always_inline]] constexpr float* Target(int i) const {
    const int32_t row = to_rows != nullptr ? to_rows[i] : i;
    return row == kNoRow ? nullptr : to + row * to_stride;
  }
  bool operator==(const CopyRowsOp&) const = default;
};

// Adds the norm of each token's input to its output: the residual connection of a block that is
// normed at its end.
struct AddNormedOp {
  int tokens = 0;
  int64_t width = 0;
  float* input = nullptr;   // [tokens][width]; the operation may overwrite it
  Norm norm;                // kRms, with no bias
  float* output = nullptr;  // [tokens][width], apart from `input`
  bool accumulate = true;   // or else the norm replaces the output, which is then not read

  bool operator==(const AddNormedOp&) const = default;
};

enum class GateFunction { kIdentity, kSigmoid, kSoftplus };

// Multiplies each value by a function of its gate.
struct GateOp {
  int tokens = 0;
  int64_t width = 0;
  float* values = nullptr;       // [tokens][width]
  const float* gates = nullptr;  // [tokens][gate_stride], of which the first width / span are read
  int64_t gate_stride = 0;       // 0 if all tokens have the same gates
  int64_t span = 1;              // how many neighbouring values share a gate; divides `width`
  GateFunction function = GateFunction::kIdentity;

  bool operator==(const GateOp&) const = default;
};

// Norms each group of neighbouring values in place, and multiplies by the SiLU of their gates.
struct GatedNormOp {
  int tokens = 0;
  int64_t width = 0;
  int64_t group = 0;             // a multiple of 8 that divides `width`
  float* values = nullptr;       // [tokens][width]
  const float* gates = nullptr;  // [tokens][gate_stride], of which the first `width` are read
  int64_t gate_stride = 0;
  bool gates_first = false;     // the gates apply before the norm, and not after it
  Norm norm;                    // kRms, with no bias
  bool shares_weights = false;  // the norm has the weights of one group, and not of all

  bool operator==(const GatedNormOp&) const = default;
};

// Replaces each x by cap * tanh(x / cap). Infinities stay, so what was masked is still masked.
struct SoftCapOp {
  int64_t count = 0;
  float* values = nullptr;
  float cap = 0;  // positive

  bool operator==(const SoftCapOp&) const = default;
};

}  // namespace bitsift
