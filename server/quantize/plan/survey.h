// Measures how much each part of a model matters.
#pragma once

#include <vector>

#include "base/progress.h"
#include "server/quantize/methods/module_fitting.h"
#include "server/quantize/run/calibration.h"

namespace bitsift::quantizer {

// Stacks of one module that must share a format.
struct Unit {
  int layer = 0;
  int module = 0;  // an index into the layer's
  std::vector<size_t> stacks;
  std::vector<QuantFormat> formats;  // that it may get
};

// Each figure is a KL divergence from the original, with that one change.
struct Survey {
  std::vector<std::vector<double>> rounding;  // [unit][format]
  std::vector<double> dropping;               // [layer]
};

struct SurveyTask {
  const HostModel& model;
  const Recipe& recipe;
  const eval::TokenWindows& windows;
  std::span<const Unit> units;  // in the order of their layers
  bool drops_layers = false;
  Progress progress;
};

// Each change gets its own copy of a short text's residual stream, and all go through the layers
// together. A unit is tried in one format, and its other figures follow from their squared errors.
absl::StatusOr<Survey> TakeSurvey(const SurveyTask& task, Workbench& bench);

}  // namespace bitsift::quantizer
