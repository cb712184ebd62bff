// What a checkpoint holds: tensors as its files store them, and the weights that those make up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/check.h"
#include "base/system/mapped_file.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift::checkpoint {

struct StoredTensor {
  std::string dtype;  // As the format spells it, such as "BF16".
  std::vector<int64_t> shape;
  // Row-major, and exactly as long as the type and shape require. It may have any alignment.
  std::span<const std::byte> data;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Element `index` of data that may have any alignment.
template <typename T>
T ElementAt(std::span<const std::byte> data, int64_t index) {
  DCHECK(index >= 0 && (index + 1) * sizeof(T) <= data.size());
  T value;
  std::memcpy(&value, data.data() + index * sizeof(T), sizeof(T));
  return value;
}

// An element of an F32, F16 or BF16 tensor.
float FloatAt(const StoredTensor& tensor, int64_t index);

int64_t ElementsOf(const StoredTensor& tensor);

// One logical tensor of a model. A quantized checkpoint may store it as several, such as codes,
// scales and zero points.
struct StoredWeight {
  // F32, F16 or BF16 data that is read where it lies. Any other type gives no `import`.
  static StoredWeight Plain(const StoredTensor& tensor);

  std::string type;            // for people: "bf16", "Q4_K", "GPTQ 4-bit"
  std::vector<int64_t> shape;  // of the dequantized values
  // The shape is [outputs][inputs], even in a family whose own checkpoints are transposed, as
  // GPT-2's Conv1D weights are.
  bool never_transposed = false;
  QuantFormat format;                            // of what `import` gives
  bool may_map_inputs = false;                   // if not, that has no InputMap
  std::vector<std::span<const std::byte>> data;  // all that `import` reads

  // Gives exactly the stored values, with the last dimension as columns and all others as rows.
  // The result may point into `data`. Its scales and values are not checked for NaN.
  std::function<absl::StatusOr<QuantMatrix>(ThreadPool&)> import;
};

// By the names that `transformers` gives an unquantized model's, such as "lm_head.weight".
using StoredWeights = std::map<std::string, StoredWeight>;

// An opened checkpoint, which threads may share. The weights' data lives as long as the checkpoint
// does, also across a move.
struct Checkpoint {
  // Drops the pages under a weight's data from resident memory. The data stays readable.
  void Evict(const StoredWeight& weight) const;

  // Notes that the checkpoint quantizes activations or the KV cache, with `count` stored scales.
  void NoteUnusedActivationScales(int64_t count);

  std::vector<MappedFile> files;
  StoredWeights weights;
  std::vector<std::string> notes;  // for the log, a line each: what is stored and goes unused
  bool omits_mtp_head = false;     // a GGUF file has layers after its model's, which are left out
};

}  // namespace bitsift::checkpoint
