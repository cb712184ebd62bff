// Fitting whole modules, and passing what that asks of their inputs back to where those are made.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/quantize/methods/fitting.h"

namespace bitsift::quantizer {

// The windows of the calibration text, at one depth.
struct Streams {
  std::vector<Window> student;  // in the quantized model
  std::vector<Window> teacher;  // in the original; empty unless the recipe distills
};

// A stack goes by the name of its first tensor in the original model.
inline const std::string& NameOf(const model::StackLayout& stack) { return stack[0].tensor.name; }
// A router, or another gate that is too small to be worth quantizing.
inline bool IsGate(const model::StackLayout& stack) {
  return stack[0].tensor.role == model::TensorRole::kRouterMatrix;
}

using Choices = std::map<std::string, Choice>;

struct Findings {
  std::map<std::string, OutputError> errors;  // by stack
  std::vector<std::string> warnings;
};

struct FitContext {
  // All of the module's matrices.
  std::vector<FitTarget> TargetsOf(const model::ModuleSpec& layout, HostModule& module) const;

  // FitProblem::kept_inputs, for the hidden channels of an MLP or an expert.
  int64_t KeptInputs(int pruned_size) const { return recipe.pruned_share > 0 ? pruned_size : 0; }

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

// Fits a module to `streams`, which it reads through any norm of its own. That norm may change too.
// With `normed`, it reads them through that module's norm instead, which stays as it is.
absl::Status FitReader(const FitContext& context, const model::ModuleSpec& layout,
                       HostModule& module, const Streams& streams,
                       const HostModule* normed = nullptr);

// For a module of whose inputs nothing is known.
absl::Status RoundModule(const FitContext& context, const model::ModuleSpec& layout,
                         HostModule& module);

// One matrix that reads the residual stream, by indexes into its layer's modules.
struct ReaderMatrix {
  int normed = 0;  // whose norm it reads through
  int module = 0;
  size_t stack = 0;
};

// What the matrix gives for each window, in place of the window's residual stream.
Streams OutputsOf(Workbench& bench, ReaderMatrix matrix, const DeviceModules& student,
                  const DeviceModules& teacher, const Streams& streams);

void DivideNorm(HostModule& module, const Row& divisors);

// A factor passes through a gate's product, but not through an activation or a clamp.
bool CanRescaleHidden(const HostModule& mlp_input, Activation activation);

// Whether ChangeOutputs can rescale, which it does through the row factors.
bool CanRescaleOutputs(const HostModule& producer, size_t stack);

// Prunes the rows of each matrix, and divides the last outputs of one, which in a module with a
// bias must be the last.
void ChangeOutputs(HostModule& producer, size_t stack, const InputChange& change);

}  // namespace bitsift::quantizer
