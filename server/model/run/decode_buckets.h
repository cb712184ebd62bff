// Decode steps come in a few sizes, so that a GPU can record each once and then repeat it.
#pragma once

#include <cstdint>

#include "server/model/run/step_inputs.h"

namespace bitsift::model {

// The most sequences that are added to a step. Each has a page of its own after StepLimits::pages,
// and another after StepLimits::history_pages.
inline constexpr int kMostPaddingSequences = 7;

inline constexpr int kMostGraphSequences = 128;

// Whether every run is one token that is sampled, at one precision, and there are few enough that
// launching kernels one by one would show.
bool CanBeGraph(const StepPlan& plan);

// Copies a plan that CanBeGraph, and adds sequences up to the next size: 1, 2, 4, or a multiple
// of 8. Their samples come last, and mean nothing.
void PadToBucket(const StepPlan& plan, const StepLimits& limits, StepPlan& padded);

// Whether the graph of a padded step includes the head. It does only if all samples read the same
// rows of the head, as there are too many other ways to keep a graph for each.
bool GraphIncludesHead(const StepInputs& inputs);

// The most graphs that steps of up to this many sequences can have.
int MostGraphs(int sequences);

}  // namespace bitsift::model
