// What a ModelInfo says of a model's weights, its memory plan and its drafter.
#pragma once

#include <span>
#include <vector>

#include "server/model/load/memory_plan.h"
#include "server/model/load/weight_source.h"
#include "server/model/model.h"

namespace bitsift::model {

// It reads no weight, and leaves out those that are borrowed.
ModelInfo DescribeWeights(const WeightSource& source);
// The same, with these sizes in place of the source's own.
ModelInfo DescribeWeights(const WeightSource& source, std::span<const TensorSummary> tensors);

// One for each of the source's tensors.
std::vector<TensorSummary> SummarizeTensors(const WeightSource& source);

// Both add to `info`.
void DescribePlan(const MemoryPlan& plan, const ModelOptions& options, ModelInfo& info);
void DescribeDrafter(const ModelSpec& drafter, const ModelInfo& weights, ModelInfo& info);

}  // namespace bitsift::model
