// How much of a device's memory a model may take, beside other models and other programs.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/model/model.h"

namespace bitsift::model {

// The KV cache that one whole context takes.
struct ContextBytes {
  int64_t least = 0;  // while it runs, with sliding windows freeing their pages
  int64_t kept = 0;   // if the prefix cache keeps all its pages
};

// What a model has to fit in, from before any of it is loaded.
class MemoryBudget {
 public:
  // `weights` gives the sizes of the weights. The options must outlive the budget.
  static absl::StatusOr<MemoryBudget> Measure(const ModelInfo& weights, const ModelOptions& options,
                                              const Backend& backend);

  // Of the weights that are on the device.
  int64_t weight_bytes() const { return weight_bytes_; }

  MemoryBudget WithMoreWeights(int64_t bytes) const {
    return {*options_, on_host_, free_bytes_, weight_bytes_ + bytes};
  }

  // The bytes for the KV cache, beside the weights and `scratch_bytes`.
  absl::StatusOr<int64_t> CacheBytes(int64_t scratch_bytes, ContextBytes context) const;

  // Whether, once this model has loaded, one like it could load beside it to replace it.
  bool FitsReplacement(int64_t scratch_bytes, int64_t cache_bytes, ContextBytes context) const;

 private:
  MemoryBudget(const ModelOptions& options, bool on_host, int64_t free_bytes, int64_t weight_bytes)
      : options_(&options),
        on_host_(on_host),
        free_bytes_(free_bytes),
        weight_bytes_(weight_bytes) {}

  const ModelOptions* options_;
  bool on_host_;
  int64_t free_bytes_;
  int64_t weight_bytes_;
};

// Rounded up, for messages.
inline int64_t MiB(int64_t bytes) { return CeilDiv(bytes, 1 << 20); }

}  // namespace bitsift::model
