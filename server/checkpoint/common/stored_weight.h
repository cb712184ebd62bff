#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"
#include "server/checkpoint/safetensors/safetensors.h"

namespace bitsift {

// One tensor of a model, however many tensors of whatever layout its checkpoint spends on it.
struct StoredWeight {
  // F32, F16 or BF16 data that is read where it lies. Any other type gives no `import`.
  static StoredWeight Plain(const StoredTensor& tensor);

  std::string type;            // for people: "bf16", "Q4_K", "GPTQ 4-bit"
  std::vector<int64_t> shape;  // of the values that it stands for
  // It has a row for each output, even in a family whose own checkpoints are transposed.
  bool upright = false;
  QuantFormat format;                            // of what `import` gives
  std::vector<std::span<const std::byte>> data;  // all that `import` reads

  // Gives exactly the stored values, with the last dimension as columns and all others as rows.
  // The result may point into `data`. Its scales and values are not checked for NaN.
  std::function<absl::StatusOr<QuantMatrix>(ThreadPool&)> import;
};

// By the names that `transformers` gives an unquantized model's, such as "lm_head.weight".
using StoredWeights = std::map<std::string, StoredWeight>;

}  // namespace bitsift
