// Fitting whole modules, and passing what that asks of their inputs back to where those are made.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/quantize/methods/fitting.h"

namespace bitsift::quantizer {

// The residual stream of each window of the calibration text, at one depth.
struct Streams {
  std::vector<Matrix> student;  // in the quantized model
  std::vector<Matrix> teacher;  // in the original; empty unless the recipe distills
};

// A stack goes by the name of its first tensor in the original model.
inline const std::string& NameOf(const model::StackLayout& stack) { return stack[0].tensor.name; }
using Choices = std::map<std::string, Choice>;

struct Findings {
  std::map<std::string, OutputError> errors;  // by stack
  std::vector<std::string> warnings;
};

struct FitContext {
  // Matrix number `slice` of each of the module's stacks.
  std::vector<FitTarget> TargetsOf(const model::ModuleSpec& layout, HostModule& module,
                                   int slice) const;

  Workbench& bench;
  const Recipe& recipe;
  const Choices& choices;
  Findings& findings;
};

// A window's tokens' weights in a MomentSum. Every token attends to the first, so that counts more.
Row PositionWeights(int64_t tokens);

// Of what the module's matrices read, through its norm.
absl::StatusOr<Moments> NormedMoments(Workbench& bench, const HostModule& module,
                                      const Streams& streams);

// Fits a module that reads the residual stream. If `may_rescale`, its norm may change too.
absl::Status FitReader(const FitContext& context, const model::ModuleSpec& layout,
                       HostModule& module, const Streams& streams, bool may_rescale = true);

void DivideNorm(HostModule& module, const Row& divisors);

// Whether ChangeOutputs can rescale, which it does through the row factors.
bool CanRescaleOutputs(const HostModule& producer, int slice);

// Prunes the rows of each matrix, and divides the last outputs of the last.
void ChangeOutputs(HostModule& producer, int slice, const InputChange& change);

}  // namespace bitsift::quantizer
