#include "server/model/load/memory_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/status.h"
#include "kernels/host_backend.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/step_inputs.h"

namespace bitsift {
namespace {

constexpr int kMaxStepTokens = 1 << 14;

struct DeviceDefaults {
  // Enough to use the device well, and few enough that a long prompt stalls no other stream.
  int step_tokens;
  int logit_rows;
};
constexpr DeviceDefaults kHostDefaults = {.step_tokens = 192, .logit_rows = 96};
constexpr DeviceDefaults kGpuDefaults = {.step_tokens = 2048, .logit_rows = 256};

int64_t MiB(int64_t bytes) { return CeilDiv(bytes, 1 << 20); }

absl::Status CheckOptions(const ModelConfig& config, const ModelOptions& options) {
  if (options.context < 0 || options.context > config.context) {
    return Invalid("the context must be from 1 to the model's own %d tokens, but is %d",
                   config.context, options.context);
  }
  if (options.max_batch < 1 || options.max_batch > ModelOptions::kMaxBatch) {
    return Invalid("a batch must have from 1 to %d sequences, but has %d", ModelOptions::kMaxBatch,
                   options.max_batch);
  }
  if (options.step_tokens < 0 || options.step_tokens > kMaxStepTokens) {
    return Invalid("a step must have from 1 to %d tokens, but has %d", kMaxStepTokens,
                   options.step_tokens);
  }
  if (options.kv_cache_bytes < 0) return Invalid("the KV cache's size must not be negative");
  if (!(options.memory_fraction >= 0 && options.memory_fraction <= 1)) {
    return Invalid("the memory fraction must be from 0 to 1, but is %g", options.memory_fraction);
  }
  return absl::OkStatus();
}

// The device memory that the weights take.
absl::StatusOr<int64_t> WeightBudget(const ModelInfo& weights, const ModelOptions& options,
                                     bool on_host) {
  if (options.expert_cache_bytes == 0) return weights.weight_bytes;
  if (options.expert_cache_bytes < 0)
    return Invalid("the expert cache's size must not be negative");
  if (weights.experts == 0) return Invalid("this model has no experts to cache");
  if (on_host)
    return Invalid("only a GPU has an expert cache: the CPU reads experts where they are");
  if (const int64_t expert = weights.expert_bytes / weights.experts;
      options.expert_cache_bytes < expert) {
    return Invalid("an expert cache must hold at least one expert, of %d MiB", MiB(expert));
  }
  if (const int64_t free = HostMemory().free_bytes; weights.expert_bytes > free) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the experts need %d MiB of the host's memory, and %d MiB are free",
                        MiB(weights.expert_bytes), MiB(free)));
  }
  return weights.weight_bytes - weights.expert_bytes +
         std::min(options.expert_cache_bytes, weights.expert_bytes);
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

// The bytes for the KV cache, given that the rest of the model takes `used` of `free_now`.
absl::StatusOr<int64_t> CacheBudget(const ModelOptions& options, bool on_host, int64_t free_now,
                                    int64_t used, int64_t context_bytes) {
  constexpr double kDefaultFraction = 0.9;
  const double fraction = options.memory_fraction > 0  ? options.memory_fraction
                          : options.kv_cache_bytes > 0 ? 1
                                                       : kDefaultFraction;
  const MemorySharing& sharing = options.sharing;
  // Other programs may have taken memory since the start.
  const int64_t free =
      sharing.free_at_start > 0
          ? std::min(sharing.free_at_start, free_now + sharing.taken + sharing.retiring)
          : free_now;
  const int64_t others = sharing.taken + sharing.later_weight_bytes;
  const int64_t left = static_cast<int64_t>(fraction * free) - others - used;
  if (left < std::max<int64_t>(options.kv_cache_bytes, 1)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the model needs %d MiB%s, and may use %g%% of the %d MiB that are free%s",
        MiB(used) + (options.kv_cache_bytes >> 20),
        options.kv_cache_bytes > 0 ? " with its KV cache" : " before any KV cache", 100 * fraction,
        MiB(free),
        others > 0 ? absl::StrFormat(
                         ", less %d MiB for other models: unload one, or ask for less KV cache",
                         MiB(others))
                   : ""));
  }
  int64_t budget = options.kv_cache_bytes;
  if (budget == 0) budget = FairShare(sharing, left, used, context_bytes);
  if (options.kv_cache_bytes == 0 && options.memory_fraction == 0) {
    // Other programs need the host's memory too, so take a quarter, or one whole context.
    if (on_host) budget = std::min(budget, std::max(left / 4, context_bytes));
    budget = std::min(budget, options.max_batch * context_bytes);
  }
  if (budget <= left - sharing.retiring) return budget;
  return absl::ResourceExhaustedError("the model needs memory that a retired one has yet to free");
}

// Whether a model like that of `plan` could load beside it, with as long a context.
bool TwinFits(const MemoryPlan& plan, ModelOptions options, bool on_host, int64_t free_now,
              int64_t context_bytes) {
  MemorySharing& sharing = options.sharing;
  const int64_t freed = sharing.replaced + std::exchange(sharing.retiring, 0);
  sharing.taken += plan.total - std::exchange(sharing.replaced, plan.total);
  return CacheBudget(options, on_host, free_now + freed - plan.total, plan.total - plan.total_cache,
                     context_bytes)
             .value_or(0) >= context_bytes;
}

// What a GPU's driver takes for itself after the plan is made: the code of the kernels, cuBLASLt's
// among them, and the graphs. It publishes no sizes, so these are generous guesses. The
// self-check's own arrays come and go within the first.
int64_t DriverBytes(const ModelConfig& config, const ModelOptions& options, int64_t device_bytes) {
  constexpr int64_t kCodeBytes = 256 << 20;
  constexpr int64_t kNodeBytes = 4 << 10;
  constexpr int64_t kLayerNodes = 12;
  return std::min(kCodeBytes, device_bytes / 32) +
         kNodeBytes * kLayerNodes * (config.layers + 1) * MostGraphs(options.max_batch);
}

}  // namespace

MemoryPlan PlanSteps(const ModelConfig& config, const ModelOptions& options, int context,
                     bool on_host) {
  const DeviceDefaults defaults = on_host ? kHostDefaults : kGpuDefaults;
  const int tokens = std::max(options.step_tokens > 0 ? options.step_tokens : defaults.step_tokens,
                              options.max_batch);
  MemoryPlan plan{.limits = {.tokens = tokens,
                             .sequences = options.max_batch,
                             .context = context,
                             .groups = {StateSpec{}},
                             .pages = PagesFor(context),
                             .history_pages = PagesFor(context),
                             .vocabulary = config.vocabulary,
                             .asynchronous = !on_host},
                  .attention = {config.heads, config.kv_heads, config.head_size, options.kv_type},
                  .logit_rows = std::min(tokens, defaults.logit_rows)};
  constexpr int64_t kFloat = sizeof(float);
  plan.step_inputs = MaxStepInputBytes(plan.limits);
  plan.residual = kFloat * tokens * config.hidden_size;
  plan.projected =
      kFloat * tokens *
      std::max<int64_t>({plan.attention.qkv_width(), config.mlp_size, config.experts.count});
  plan.attended = kFloat * tokens * config.query_width();
  const TensorNames& names = config.family->tensors;
  const bool norms_outputs = !names.attention_output_norm.empty() || !names.mlp_output_norm.empty();
  plan.unnormed = norms_outputs ? plan.residual : 0;
  plan.routes = kFloat * tokens * config.experts.choices;
  plan.shortlists = kFloat * plan.logit_rows * std::max(kRescoreScratch, kMaxAlternatives);
  plan.logits = kFloat * plan.logit_rows * config.vocabulary;
  plan.mixed = config.head_mixer ? kFloat * plan.logit_rows * config.hidden_size : 0;
  plan.samples = int64_t{sizeof(SampleResult)} * (tokens + 1);
  plan.alternatives = int64_t{sizeof(Alternatives)} * tokens;
  plan.total_scratch = plan.step_inputs + plan.residual + plan.projected + plan.attended +
                       plan.unnormed + 2 * plan.routes + plan.shortlists + plan.logits +
                       plan.mixed + plan.samples + plan.alternatives;
  for (const Rope& rope : config.ropes) {
    const int short_context = rope.HasLongSequences(context) ? rope.short_context : 0;
    plan.total_scratch += kFloat * (context + short_context) * rope.size();
  }
  return plan;
}

absl::StatusOr<int64_t> ReserveScratch(Backend& backend, const ModelConfig& config,
                                       const MemoryPlan& plan, int64_t least_rows,
                                       int64_t least_columns) {
  const int64_t hidden = config.hidden_size;
  const TensorNames& names = config.family->tensors;
  const ExpertsConfig& experts = config.experts;
  const int64_t mlp_rows = config.mlp_size * (names.fused_gate ? 2 : std::ssize(names.mlp_input));
  const Weights layer(
      {},
      std::max<int64_t>({least_rows, hidden, plan.attention.qkv_width(), mlp_rows, experts.count}),
      std::max<int64_t>(
          {least_columns, hidden, config.query_width(), config.mlp_size, experts.size}),
      1);
  const Weights head({}, config.vocabulary, hidden, 1);
  const Weights expert_in({}, experts.size, hidden, experts.count);
  const Weights expert_out({}, hidden, experts.size, experts.count);
  const StepLimits& limits = plan.limits;
  std::vector<Op> largest = {LinearOp{.tokens = limits.tokens, .weights = {&layer}},
                             AttentionOp{.batch = {.tokens = limits.tokens,
                                                   .sequences = limits.sequences,
                                                   .longest_context = limits.context},
                                         .shape = plan.attention},
                             LinearOp{.tokens = plan.logit_rows, .weights = {&head}},
                             RescoreOp{.linear = {.tokens = plan.logit_rows, .weights = {&head}}},
                             SampleOp{.rows = plan.logit_rows, .vocabulary = config.vocabulary}};
  if (experts.count > 0) {
    largest.emplace_back(ExpertsOp{.tokens = limits.tokens,
                                   .routes = {experts.choices},
                                   .weights = {&expert_in, &expert_in, &expert_out}});
  }
  return backend.Reserve(largest);
}

absl::StatusOr<MemoryBudget> MeasureMemory(const ModelConfig& config, const ModelInfo& weights,
                                           const ModelOptions& options, const Backend& backend) {
  RETURN_IF_ERROR(CheckOptions(config, options));
  ASSIGN_OR_RETURN(const int64_t weight_bytes,
                   WeightBudget(weights, options, backend.device().shares_host_memory));
  return MemoryBudget{backend.memory().free_bytes, weight_bytes};
}

absl::StatusOr<MemoryPlan> PlanMemory(const ModelConfig& config, const MemoryBudget& budget,
                                      const Precisions& precisions, const ModelOptions& options,
                                      Backend& backend) {
  const bool on_host = backend.device().shares_host_memory;
  constexpr int64_t kPageHistory = kPageTokens * sizeof(int32_t);
  std::vector<int64_t> layer_pages;
  int64_t corrections = std::ssize(precisions.head_bias);
  for (const KvFormat& format : precisions.kv_formats) {
    layer_pages.push_back(
        backend.KvPageBytes({config.heads, config.kv_heads, config.head_size, format.type}));
    corrections += 2 * std::ssize(format.scales);
  }
  const int64_t page = std::reduce(layer_pages.begin(), layer_pages.end(), kPageHistory);
  const int wanted = options.context > 0 ? options.context : config.context;
  const auto pages_beside = [&](int64_t used) -> absl::StatusOr<int64_t> {
    ASSIGN_OR_RETURN(const int64_t bytes, CacheBudget(options, on_host, budget.free, used,
                                                      CeilDiv(wanted, kPageTokens) * page));
    const int least = std::max(options.context, 1);
    if (bytes / page >= CeilDiv(least, kPageTokens))
      return std::min<int64_t>(bytes / page, kMaxPoolPages);
    return absl::ResourceExhaustedError(
        absl::StrFormat("a context of %d tokens needs %d MiB of KV cache, but there are %d MiB",
                        least, MiB(CeilDiv(least, kPageTokens) * page), bytes >> 20));
  };

  // Scratch memory grows with the context, so that is first cut to what the cache could hold.
  ASSIGN_OR_RETURN(const int64_t most_pages, pages_beside(budget.weights));
  MemoryPlan plan =
      PlanSteps(config, options, std::min<int64_t>(wanted, most_pages * kPageTokens), on_host);
  plan.input_bits = precisions.input_bits;
  ASSIGN_OR_RETURN(const int64_t reserved, ReserveScratch(backend, config, plan));
  const int64_t padding_pages = on_host ? 0 : kMostPaddingSequences;
  plan.total_scratch += reserved + padding_pages * page + corrections * int64_t{sizeof(float)};
  if (!on_host) plan.total_scratch += DriverBytes(config, options, backend.memory().total_bytes);
  ASSIGN_OR_RETURN(const int64_t pages, pages_beside(budget.weights + plan.total_scratch));
  plan.limits.pages = plan.limits.history_pages = static_cast<int>(pages);
  plan.limits.context = std::min(plan.limits.context, plan.limits.pages * kPageTokens);
  for (const Rope& rope : config.ropes) {
    if (rope.HasLongSequences(plan.limits.context)) plan.limits.short_context = rope.short_context;
  }
  for (const int64_t layer_page : layer_pages)
    plan.layer_caches.push_back((pages + padding_pages) * layer_page);
  plan.history = (pages + padding_pages) * kPageHistory;
  plan.total_cache = pages * page;
  plan.total = budget.weights + plan.total_scratch + plan.total_cache;
  plan.twin_fits = TwinFits(plan, options, on_host, budget.free,
                            CeilDiv(plan.limits.context, kPageTokens) * page);
  return plan;
}

}  // namespace bitsift
