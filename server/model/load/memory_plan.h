#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/model/checks/precisions.h"
#include "server/model/model.h"
#include "server/model/spec/config.h"

namespace bitsift {

// All the device memory that a model will use besides its weights, in bytes.
struct MemoryPlan {
  StepLimits limits;
  AttentionShape attention;
  int logit_rows = 0;
  int input_bits = 8;

  int64_t step_inputs = 0;
  int64_t residual = 0;
  // Queries, keys and values, then the MLP's hidden values or the router's logits.
  int64_t projected = 0;
  int64_t attended = 0;
  int64_t unnormed = 0;  // a block's output, if it is normed before it joins the residual
  int64_t routes = 0;    // their experts, and as much again for their weights
  int64_t mixed = 0;     // the head's inputs, if it has a mixer
  int64_t logits = 0;
  int64_t shortlists = 0;
  int64_t alternatives = 0;
  int64_t samples = 0;  // and a counter before them
  std::vector<int64_t> layer_caches;
  int64_t history = 0;

  int64_t total_scratch = 0;  // with the back end's own, its driver's, and the RoPE tables
  int64_t total_cache = 0;
  int64_t total = 0;       // both, and the weights
  bool twin_fits = false;  // a replacement of the same size, beside it
};

// The part of a plan that does not depend on the free memory: all but the KV cache and the totals.
MemoryPlan PlanSteps(const ModelConfig& config, const ModelOptions& options, int context,
                     bool on_host);

// Reserves the back end's scratch memory for such steps, and for matrices of at least this shape.
absl::StatusOr<int64_t> ReserveScratch(Backend& backend, const ModelConfig& config,
                                       const MemoryPlan& plan, int64_t least_rows = 0,
                                       int64_t least_columns = 0);

// What a model has to fit in, from before any of it is loaded.
struct MemoryBudget {
  int64_t free = 0;
  int64_t weights = 0;  // those that are on the device
};

// Also checks the options.
absl::StatusOr<MemoryBudget> MeasureMemory(const ModelConfig& config, const ModelInfo& weights,
                                           const ModelOptions& options, const Backend& backend);

// Divides the budget, and reserves the back end's scratch memory. It needs no weights, so a model
// that cannot fit can fail at once.
absl::StatusOr<MemoryPlan> PlanMemory(const ModelConfig& config, const MemoryBudget& budget,
                                      const Precisions& precisions, const ModelOptions& options,
                                      Backend& backend);

}  // namespace bitsift
