// How much of a device's memory a model may take, beside other models and other programs.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/model/model.h"

namespace bitsift::model {

// The KV cache that one whole context takes.
struct ContextBytes {
  int64_t least = 0;  // while it runs, with sliding windows freeing their pages
  int64_t kept = 0;   // if the prefix cache keeps all its pages
};

// The memory that is free, from before a model's files are mapped.
struct FreeMemory {
  // Within any limit of the cgroup, of `ulimit -v` and of `ulimit -d`.
  static FreeMemory Measure(const Backend& backend);
  // As if the device had `bytes`, all of them free.
  static FreeMemory Suppose(int64_t bytes, const Backend& backend);

  MemoryInfo device;
  int64_t host_bytes = 0;  // for the weights that a GPU leaves there
  std::string limit;       // the `ulimit` command that bounds the device's memory, if one does
  bool is_measured = true;
};

// How much of `free_bytes` the models with these options may take together.
int64_t UsableBytes(const ModelOptions& options, int64_t free_bytes);

// What a model has to fit in, from before any of it is loaded.
class MemoryBudget {
 public:
  // `weights` gives the sizes of the weights. The options must outlive the budget.
  static absl::StatusOr<MemoryBudget> Create(const ModelInfo& weights, const ModelOptions& options,
                                             const FreeMemory& memory, const Backend& backend);

  // Of the weights that are on the device.
  int64_t weight_bytes() const { return weight_bytes_; }

  const FreeMemory& memory() const { return memory_; }

  MemoryBudget WithMoreWeights(int64_t bytes) const {
    return {*options_, on_host_, memory_, weight_bytes_ + bytes};
  }

  // The bytes for the KV cache, beside the weights and `scratch_bytes`.
  absl::StatusOr<int64_t> CacheBytes(int64_t scratch_bytes, ContextBytes context) const;

  // Whether, once this model has loaded, one like it could load beside it to replace it.
  bool FitsReplacement(int64_t scratch_bytes, int64_t cache_bytes, ContextBytes context) const;

 private:
  MemoryBudget(const ModelOptions& options, bool on_host, FreeMemory memory, int64_t weight_bytes)
      : options_(&options),
        on_host_(on_host),
        memory_(std::move(memory)),
        weight_bytes_(weight_bytes) {}

  const ModelOptions* options_;
  bool on_host_;
  FreeMemory memory_;
  int64_t weight_bytes_;
};

// While a model loads, `ulimit -v` must hold its files beside its weights. Fails unless there is
// room for `bytes` more.
absl::Status CheckAddressSpace(int64_t bytes);

// Rounded up, for messages.
inline int64_t MiB(int64_t bytes) { return CeilDiv(bytes, 1 << 20); }

}  // namespace bitsift::model
