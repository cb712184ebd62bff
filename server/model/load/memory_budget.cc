#include "server/model/load/memory_budget.h"

#include <algorithm>

#include "base/status.h"
#include "base/system/process_limits.h"
#include "kernels/host_backend.h"

namespace bitsift::model {
namespace {

// The device memory that the weights take.
absl::StatusOr<int64_t> WeightBudget(const ModelInfo& weights, const ModelOptions& options,
                                     bool on_host, int64_t host_bytes) {
  const int64_t table_bytes = on_host ? 0 : weights.table_bytes;
  const int64_t host_free = host_bytes - table_bytes;
  if (host_free < 0) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the per-layer embeddings need %d MiB of the host's memory, and %d MiB are free",
        MiB(table_bytes), MiB(host_bytes)));
  }
  const int64_t bytes = weights.weight_bytes - table_bytes;
  if (options.expert_cache_bytes == 0) return bytes;
  if (options.expert_cache_bytes < 0)
    return Invalid("the expert cache's size must not be negative");
  if (weights.experts == 0) return Invalid("this model has no experts to cache");
  if (on_host)
    return Invalid("only a GPU has an expert cache: the CPU reads experts where they are");
  if (const int64_t expert = weights.expert_bytes / weights.experts;
      options.expert_cache_bytes < expert) {
    return Invalid("an expert cache must hold at least one expert, of %d MiB", MiB(expert));
  }
  if (weights.expert_bytes > host_free) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the experts need %d MiB of the host's memory, and %d MiB are free",
                        MiB(weights.expert_bytes), MiB(host_free)));
  }
  return bytes - weights.expert_bytes + std::min(options.expert_cache_bytes, weights.expert_bytes);
}

double UsableFraction(const ModelOptions& options) {
  constexpr double kDefaultFraction = 0.9;
  if (options.memory_fraction > 0) return options.memory_fraction;
  return options.kv_cache_bytes > 0 ? 1 : kDefaultFraction;
}

// The most of `left` that this model's KV cache may take, if the others are to have theirs.
int64_t FairShare(const MemorySharing& sharing, int64_t left, int64_t used, int64_t context_bytes) {
  if (sharing.may_be_replaced) {
    // The memory of a model that this one replaces is where its own replacement will go.
    const int64_t share = (left + sharing.replaced - used) / (sharing.later_models + 2);
    if (share >= context_bytes) return std::min(share, left);
  }
  return left / (sharing.later_models + 1);
}

// The bytes for the KV cache, given that the rest of the model takes `used` of `memory`.
absl::StatusOr<int64_t> CacheBudget(const ModelOptions& options, bool on_host,
                                    const FreeMemory& memory, int64_t used, ContextBytes context) {
  const MemorySharing& sharing = options.sharing;
  const int64_t free_now = memory.device.free_bytes;
  const int64_t free_at_start = sharing.free_at_start > 0 ? sharing.free_at_start : free_now;
  // Other programs may have taken memory since the start.
  const int64_t free = std::min(free_at_start, free_now + sharing.taken + sharing.retiring);
  const int64_t others = sharing.taken + sharing.later_weight_bytes;
  const int64_t left = UsableBytes(options, free) - others - used;
  if (left < std::max<int64_t>(options.kv_cache_bytes, 1)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the model needs %d MiB%s, and may use %g%% of the %d MiB that are free%s%s",
        MiB(used) + (options.kv_cache_bytes >> 20),
        options.kv_cache_bytes > 0 ? " with its KV cache" : " before any KV cache",
        100 * UsableFraction(options), MiB(free),
        memory.limit.empty() ? "" : " under " + memory.limit,
        others > 0 ? absl::StrFormat(
                         ", less %d MiB for other models: unload one, or ask for less KV cache",
                         MiB(others))
                   : ""));
  }
  int64_t budget = options.kv_cache_bytes;
  if (budget == 0) budget = FairShare(sharing, left, used, context.least);
  if (options.kv_cache_bytes == 0 && options.memory_fraction == 0) {
    // Other programs need the host's memory too, so take a quarter, or one whole context. That is a
    // quarter of what the model would have alone, or it would depend on the order of the loads.
    const int64_t alone = UsableBytes(options, free_at_start) - used;
    if (on_host) budget = std::min(budget, std::max(alone / 4, context.least));
    budget = std::min(budget, options.max_batch * context.kept);
  }
  if (budget <= left - sharing.retiring) return budget;
  return absl::ResourceExhaustedError("the model needs memory that a retired one has yet to free");
}

}  // namespace

FreeMemory FreeMemory::Measure(const Backend& backend) {
  FreeMemory memory = {.device = backend.memory(), .host_bytes = HostMemory().free_bytes};
  for (const auto& [command, left] :
       {std::pair("ulimit -v", AddressSpaceLeft()), std::pair("ulimit -d", DataSpaceLeft())}) {
    if (!left) continue;
    memory.host_bytes = std::min(memory.host_bytes, *left);
    if (!backend.device().shares_host_memory || *left >= memory.device.free_bytes) continue;
    memory.device.free_bytes = *left;
    memory.limit = command;
  }
  return memory;
}

FreeMemory FreeMemory::Suppose(int64_t bytes, const Backend& backend) {
  return {
      .device = {bytes, bytes}, .host_bytes = Measure(backend).host_bytes, .is_measured = false};
}

int64_t UsableBytes(const ModelOptions& options, int64_t free_bytes) {
  return static_cast<int64_t>(UsableFraction(options) * free_bytes);
}

absl::Status CheckAddressSpace(int64_t bytes) {
  const std::optional<int64_t> left = AddressSpaceLeft();
  if (!left || bytes <= *left) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model's files are mapped beside its weights while it loads, which needs %d MiB more "
      "than ulimit -v allows",
      MiB(bytes - *left)));
}

absl::StatusOr<MemoryBudget> MemoryBudget::Create(const ModelInfo& weights,
                                                  const ModelOptions& options,
                                                  const FreeMemory& memory,
                                                  const Backend& backend) {
  if (options.kv_cache_bytes < 0) return Invalid("the KV cache's size must not be negative");
  if (!(options.memory_fraction >= 0 && options.memory_fraction <= 1)) {
    return Invalid("the memory fraction must be from 0 to 1, but is %g", options.memory_fraction);
  }
  const bool on_host = backend.device().shares_host_memory;
  ASSIGN_OR_RETURN(const int64_t weight_bytes,
                   WeightBudget(weights, options, on_host, memory.host_bytes));
  // A plan counts all the back end's scratch memory, of which an earlier model may have some
  // already.
  MemoryBudget budget(options, on_host, memory, weight_bytes);
  budget.memory_.device.free_bytes += backend.ScratchBytes({});
  return budget;
}

absl::StatusOr<int64_t> MemoryBudget::CacheBytes(int64_t scratch_bytes,
                                                 ContextBytes context) const {
  return CacheBudget(*options_, on_host_, memory_, weight_bytes_ + scratch_bytes, context);
}

// Plans the replacement's load as the server would see it then: this model is loaded and is the one
// to be replaced, and the models that are now being replaced or retired are gone.
bool MemoryBudget::FitsReplacement(int64_t scratch_bytes, int64_t cache_bytes,
                                   ContextBytes context) const {
  const MemorySharing& now = options_->sharing;
  const int64_t fixed_bytes = weight_bytes_ + scratch_bytes;
  const int64_t own_bytes = fixed_bytes + cache_bytes;
  ModelOptions later = *options_;
  later.sharing.taken += own_bytes - now.replaced;
  later.sharing.replaced = own_bytes;
  later.sharing.retiring = 0;
  FreeMemory free_later = memory_;
  free_later.device.free_bytes += now.replaced + now.retiring - own_bytes;
  return CacheBudget(later, on_host_, free_later, fixed_bytes, context).value_or(0) >=
         context.least;
}

}  // namespace bitsift::model
