// Decode steps come in a few sizes, so that a GPU can record each once and then repeat it. So do
// verifying steps, in which runs have drafts.
#pragma once

#include <cstdint>
#include <vector>

#include "server/model/run/step_inputs.h"

namespace bitsift::model {

// The most sequences that are added to a step. Each has a page of its own after StepLimits::pages,
// and another after StepLimits::history_pages.
inline constexpr int kMostPaddingSequences = 8;

inline constexpr int kMostGraphSequences = 128;

// In a verifying step, with its padding.
inline constexpr int kMostVerifiedTokens = 64;

struct Bucket {
  int sequences = 0;
  int tokens = 0;

  auto operator<=>(const Bucket&) const = default;
};

// The size that a step of short runs is padded to:
//
//   decoding                 1, 2, 4, or a multiple of 8 sequences
//   verifying one sequence   its own
//   verifying several        the next of those counts above theirs, and a multiple of 8 tokens
//
// The added runs take the added tokens, so a verifying step needs at least one.
Bucket BucketOf(Bucket step, const StepLimits& limits);

// Whether a verifying step of this size has a graph.
bool HasVerifyingGraph(Bucket step, const StepLimits& limits);

// For each bucket of verifying steps, the size of one such step, the smallest first.
std::vector<Bucket> VerifyingSteps(const StepLimits& limits);

// The most runs in a step, with those that pad it.
int MostPaddedSequences(const StepLimits& limits);

// Whether the step samples, all its runs are short and of one precision, and there are few enough
// that launching kernels one by one would show.
bool CanBeGraph(const StepPlan& plan, const StepLimits& limits);

// Copies a plan that CanBeGraph, fills it up to its bucket, and gives every token a sample. The
// added samples come last, and mean nothing.
void PadToBucket(const StepPlan& plan, const StepLimits& limits, StepPlan& padded);

// Replaces a padded step's lengths by the bounds of its bucket. Otherwise each length of context or
// draft would have a graph of its own.
void WidenToBucket(const StepLimits& limits, Batch& batch);

// Whether the graph of a padded step includes the head. It does only if all samples read the same
// rows of the head, as there are too many other ways to keep a graph for each.
bool GraphIncludesHead(const StepInputs& inputs);

// The most graphs that a model's steps can have.
int MostGraphs(const StepLimits& limits);

}  // namespace bitsift::model
