// A mixture of experts: the router's GEMM, its top-k, and one operation for all the chosen experts.
// That operation adds to the residual stream by itself, so no norm can follow it, and in a parallel
// layer the mixture must be the last block.

#include "absl/strings/str_format.h"
#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

// The router's norm is the experts' too.
enum MixtureModule { kRouter, kExpertInputs, kExpertOutputs, kMixtureModules };

// Which of the matrices that one stored tensor holds for each expert.
struct FusedPart {
  int index = 0;
  int count = 1;
};

StackLayout ExpertStack(const MixtureSpec& mixture, const ModuleBuilder& builder,
                        std::string_view name, FusedPart fused, int64_t rows, int64_t columns) {
  StackLayout parts;
  for (int64_t expert = 0; expert < mixture.experts; ++expert) {
    if (mixture.names.each.empty()) {
      TensorSpec all = builder.Matrix(name, TensorRole::kExpertMatrix,
                                      rows * fused.count * mixture.experts, columns);
      all.slices = mixture.experts;
      parts.push_back({all, (expert * fused.count + fused.index) * rows, rows});
    } else {
      DCHECK(fused.count == 1);
      const std::string own = absl::StrFormat("%s.%d.%s", mixture.names.each, expert, name);
      parts.push_back({builder.Matrix(own, TensorRole::kExpertMatrix, rows, columns)});
    }
  }
  return parts;
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const MixtureSpec& mixture, const ModuleBuilder& builder) {
  CHECK(builder.wiring() != Wiring::kSandwich);
  const MixtureSpec::Names& names = mixture.names;
  const int64_t hidden = builder.hidden_size();
  const int fused = names.input.size() == 1 ? 2 : 1;
  std::vector<ModuleSpec> modules(kMixtureModules);
  modules[kRouter] = builder.Normed(ModuleRole::kRouter, names.norm, hidden);
  modules[kRouter].stacks = {{TensorPart{
      builder.Matrix(names.router, TensorRole::kRouterMatrix, mixture.experts, hidden)}}};
  modules[kExpertInputs].role = ModuleRole::kReadsResidual;
  modules[kExpertInputs].stacks = {
      ExpertStack(mixture, builder, names.input.front(), {0, fused}, mixture.size, hidden),
      ExpertStack(mixture, builder, names.input.back(), {fused - 1, fused}, mixture.size, hidden)};
  modules[kExpertOutputs].role = ModuleRole::kWritesResidual;
  modules[kExpertOutputs].stacks = {
      ExpertStack(mixture, builder, names.output, {}, hidden, mixture.size)};
  return modules;
}

ExpertWeights ExpertsIn(std::span<const Projection> mixture_modules) {
  const std::vector<const Weights*>& inputs = mixture_modules[kExpertInputs].matrices;
  return {inputs[0], inputs[1], mixture_modules[kExpertOutputs].matrices[0]};
}

Routes RecordRouter(const MixtureSpec& mixture, const Projection& router, Pass& pass) {
  const float* logits = pass.Read(router);
  const Routes routes{mixture.choices, pass.Temporary<int32_t>(mixture.choices),
                      pass.Temporary<float>(mixture.choices)};
  pass.Add(RouteOp{pass.inputs().tokens, mixture.experts, logits, mixture.renormalize, routes});
  return routes;
}

void RecordOps(const MixtureSpec& mixture, const BlockData& data, Pass& pass) {
  pass.Add(ExpertsOp{.tokens = pass.inputs().tokens,
                     .input = pass.residual(),
                     .norm = data.modules[kRouter].norm,
                     .routes = RecordRouter(mixture, data.modules[kRouter], pass),
                     .weights = ExpertsIn(data.modules),
                     .activation = mixture.activation,
                     .output = pass.residual(),
                     .scale = pass.model().residual_scale,
                     .coarse_tokens = pass.inputs().coarse_tokens,
                     .input_bits = pass.inputs().input_bits});
}

}  // namespace bitsift::model
