// Parts of a GGUF file's tensors, and the weights that are read from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "server/checkpoint/common/contents.h"
#include "server/checkpoint/gguf/gguf.h"

namespace bitsift::checkpoint {

// A vector, a matrix, or a matrix for each expert. The rows of a vector are its elements.
struct GgufTensorView {
  static GgufTensorView Of(const Gguf::Tensor& tensor);

  // Of one matrix, where there is one for each expert.
  int64_t rows() const { return shape[shape.size() == 3 ? 1 : 0]; }

  // These rows of each matrix. A vector must not be in blocks.
  GgufTensorView Rows(int64_t first, int64_t count) const;
  GgufTensorView Expert(int64_t index) const;
  // Of a whole vector or matrix: all its values as a vector, and a vector as a matrix of one row.
  GgufTensorView Flattened() const;
  GgufTensorView AsMatrix() const;

  const GgmlType* type = nullptr;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;  // from the first row to the end of the last
  int64_t expert_stride = 0;        // in bytes
  // Empty, or an F32 for each matrix, which multiplies its weights. The type must be quantized.
  std::span<const std::byte> scales;
};

// From a row in Hugging Face's order to its place in the file. Empty if the two are the same.
using GgufRowOrder = std::function<int64_t(int64_t)>;

StoredWeight GgufMatrix(const GgufTensorView& view, GgufRowOrder order = {});

// From a value in the file to Hugging Face's. Null if the two are the same.
using GgufValueMap = float (*)(float);

StoredWeight GgufVector(const GgufTensorView& view, GgufRowOrder order = {},
                        GgufValueMap restore = nullptr);

// A matrix of F32 whose rows have a value of each in turn. The two have the same shape.
StoredWeight AlternateGgufValues(const GgufTensorView& even, const GgufTensorView& odd);

// For each expert, the rows of `gate` and then those of `up`, which has the same type and shape.
StoredWeight JoinGgufExperts(const GgufTensorView& gate, const GgufTensorView& up);

}  // namespace bitsift::checkpoint
