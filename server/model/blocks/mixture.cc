// A mixture of experts: the router's GEMM, its top-k, one operation for all the chosen experts, and
// the GEMMs of any shared expert. The experts add to the residual stream by themselves, so in a
// parallel layer the mixture must be the last block.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

int InputMatrices(const MixtureSpec& mixture) { return mixture.gated ? 2 : 1; }

// One matrix of each expert.
struct ExpertMatrix {
  std::string_view name;
  std::string_view stacked_name;
  int64_t rows = 0;
  int64_t columns = 0;
  // Its place among the matrices that a stacked tensor holds for each expert.
  int index = 0;
  int count = 1;
};

std::string StackedName(const MixtureSpec& mixture, std::string_view name) {
  return absl::StrFormat("%s.%s", mixture.names.experts, name);
}

StackLayout ExpertStack(const MixtureSpec& mixture, const ModuleBuilder& builder,
                        const ExpertMatrix& matrix) {
  const auto [name, stacked_name, rows, columns, index, count] = matrix;
  StackLayout parts;
  for (int64_t expert = 0; expert < mixture.experts; ++expert) {
    if (mixture.storage == MixtureSpec::Storage::kEach) {
      const std::string own = absl::StrFormat("%s.%d.%s", mixture.names.experts, expert, name);
      parts.push_back({builder.Matrix(own, TensorRole::kExpertMatrix, rows, columns)});
      continue;
    }
    TensorSpec all = builder.Matrix(StackedName(mixture, stacked_name), TensorRole::kExpertMatrix,
                                    rows * count * mixture.experts, columns);
    all.slices = mixture.experts;
    all.transposed = mixture.storage == MixtureSpec::Storage::kTransposed;
    if (mixture.interleaved && count > 1) {
      parts.push_back({all, expert * count * rows + index, rows, 1, count});
    } else {
      parts.push_back({all, (expert * count + index) * rows, rows});
    }
  }
  return parts;
}

// Biases are stacked however the matrices are stored.
TensorSpec ExpertBiases(const MixtureSpec& mixture, const ModuleBuilder& builder,
                        std::string_view name, int count, int64_t rows) {
  const int64_t width = count * rows;
  TensorSpec biases = builder.Bias(StackedName(mixture, name), mixture.experts * width);
  biases.shape = {mixture.experts, width};
  if (mixture.interleaved) biases.order = {rows, count};
  return biases;
}

void DeclareExperts(const MixtureSpec& mixture, const ModuleBuilder& builder, ModuleSpec& inputs,
                    ModuleSpec& outputs) {
  const MixtureSpec::Names& names = mixture.names;
  const bool is_latent = mixture.latent_size > 0;
  const int64_t width = is_latent ? mixture.latent_size : builder.hidden_size();
  const int count = InputMatrices(mixture);
  inputs.role = is_latent ? ModuleRole::kInner : ModuleRole::kReadsResidual;
  for (int i = 0; i < count; ++i) {
    inputs.stacks.push_back(ExpertStack(
        mixture, builder, {names.input[i], names.stacked_input, mixture.size, width, i, count}));
  }
  outputs.role = is_latent ? ModuleRole::kInner : ModuleRole::kWritesResidual;
  outputs.stacks = {
      ExpertStack(mixture, builder, {names.output, names.stacked_output, width, mixture.size})};
  if (!mixture.bias) return;
  inputs.bias = {ExpertBiases(mixture, builder, names.stacked_input, count, mixture.size)};
  outputs.bias = {ExpertBiases(mixture, builder, names.stacked_output, 1, width)};
}

ModuleSpec RouterModule(const MixtureSpec& mixture, const ModuleBuilder& builder) {
  const MixtureSpec::Names& names = mixture.names;
  const int64_t hidden = builder.hidden_size();
  ModuleSpec router = builder.Normed(ModuleRole::kRouter, names.norm, hidden);
  const auto add = [&](std::string_view name, int64_t rows) {
    router.stacks.push_back(
        {TensorPart{builder.Matrix(name, TensorRole::kRouterMatrix, rows, hidden)}});
  };
  add(names.router, mixture.experts);
  if (mixture.shared_gate) add(names.shared_gate, 1);
  if (mixture.bias) router.bias = {builder.Bias(names.router, mixture.experts)};
  if (mixture.selection_bias)
    router.parameters = {builder.Vector(names.selection_bias, mixture.experts)};
  if (mixture.factors) router.parameters = {builder.Vector(names.factors, mixture.experts)};
  return router;
}

// Gives the router, the experts and their results the norms of a sandwich.
void AddSandwichNorms(const MixtureSpec& mixture, const ModuleBuilder& builder,
                      std::span<ModuleSpec> modules) {
  CHECK(mixture.shared && mixture.latent_size == 0);
  const MixtureSpec::Names& names = mixture.names;
  const int64_t hidden = builder.hidden_size();
  const auto weights_of = [&](std::string_view norm) {
    return builder.Normed(ModuleRole::kInner, norm, hidden).norm_weight;
  };
  modules[kRouter].norm_weight = {builder.Vector(names.router_norm, hidden)};
  modules[kExpertInputs].norm_weight = weights_of(names.norm);
  modules[kExpertOutputs].output_norm = weights_of(names.experts_norm);
  modules[kMixtureNorm].output_norm = weights_of(names.output_norm);
}

struct Routing {
  const float* logits = nullptr;
  Routes routes;
};

Routing RecordRouting(const MixtureSpec& mixture, const Projection& router, Pass& pass) {
  const int tokens = pass.inputs().tokens;
  LinearOp linear = pass.LinearOf(router, pass.residual());
  linear.output = pass.Temporary<float>(linear.output_width());
  linear.scale = mixture.logit_scale;
  pass.Add(linear);
  if (mixture.logit_cap > 0)
    pass.Add(SoftCapOp{tokens * linear.output_width(), linear.output, mixture.logit_cap});
  const Routes routes{mixture.choices, pass.Temporary<int32_t>(mixture.choices),
                      pass.Temporary<float>(mixture.choices)};
  pass.Add(RouteOp{.tokens = tokens,
                   .experts = mixture.experts,
                   .logits = linear.output,
                   .renormalize = mixture.renormalize,
                   .routes = routes,
                   .extra_width = mixture.shared_gate ? 1 : 0,
                   .scoring = mixture.scoring,
                   .bias = mixture.selection_bias ? router.parameters : nullptr,
                   .groups = mixture.groups,
                   .chosen_groups = mixture.chosen_groups,
                   .factors = mixture.factors ? router.parameters : nullptr});
  return {linear.output, routes};
}

Projection WithNorm(Projection projection, const Norm& norm) {
  projection.norm = norm;
  return projection;
}

// The shared expert's hidden values.
float* RecordSharedInput(const MixtureSpec& mixture, const Projection& input, Pass& pass) {
  return pass.Read(input, mixture.shared->activation, mixture.shared->gated);
}

// Routes the tokens and adds the experts. They are neighbours, so that a GPU can fuse them. Returns
// the router's logits.
const float* RecordRouted(const MixtureSpec& mixture, const Projection& router, ExpertsOp experts,
                          Pass& pass) {
  const Routing routing = RecordRouting(mixture, router, pass);
  experts.routes = routing.routes;
  pass.Add(experts);
  return routing.logits;
}

void RecordSharedGate(const MixtureSpec& mixture, float* hidden, const float* logits, Pass& pass) {
  const int64_t size = mixture.shared->size;
  pass.Add(GateOp{.tokens = pass.inputs().tokens,
                  .width = size,
                  .values = hidden,
                  .gates = Advanced(logits, mixture.experts),
                  .gate_stride = mixture.experts + 1,
                  .span = size,
                  .function = GateFunction::kSigmoid});
}

// residual += norm(norm(shared expert) + norm(experts))
void RecordSandwich(const MixtureSpec& mixture, std::span<const Projection> modules,
                    ExpertsOp experts, Pass& pass) {
  const int tokens = pass.inputs().tokens;
  const int64_t width = pass.model().hidden_size;
  float* shared = pass.Multiply(modules[kSharedOutput],
                                RecordSharedInput(mixture, modules[kSharedInput], pass));
  experts.norm = modules[kExpertInputs].norm;
  experts.accumulate = false;
  experts.output = pass.Temporary<float>(width);
  RecordRouted(mixture, modules[kRouter], experts, pass);
  auto* sum = pass.Temporary<float>(width);
  pass.Add(AddNormedOp{tokens, width, shared, modules[kSharedOutput].output_norm, sum,
                       /*accumulate=*/false});
  pass.Add(AddNormedOp{tokens, width, experts.output, modules[kExpertOutputs].output_norm, sum});
  pass.Add(AddNormedOp{tokens, width, sum, modules[kMixtureNorm].output_norm, pass.residual()});
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const MixtureSpec& mixture, const ModuleBuilder& builder) {
  CHECK(builder.wiring() != Wiring::kPostNorm);
  const MixtureSpec::Names& names = mixture.names;
  const bool in_sandwich = builder.wiring() == Wiring::kSandwich;
  std::vector<ModuleSpec> modules(kMixtureModules);
  modules[kRouter] = RouterModule(mixture, builder);
  DeclareExperts(mixture, builder, modules[kExpertInputs], modules[kExpertOutputs]);
  if (mixture.shared) {
    MlpSpec shared = *mixture.shared;
    if (!in_sandwich) shared.names.norm = {};
    std::ranges::move(ModulesOf(shared, builder), modules.begin() + kSharedInput);
  }
  if (mixture.latent_size > 0) {
    modules[kLatentDown] =
        builder.Reader({}, {&names.latent_input, 1}, {mixture.latent_size}, false);
    modules[kLatentUp] = builder.Writer(names.latent_output, mixture.latent_size, false, {});
  }
  if (in_sandwich) AddSandwichNorms(mixture, builder, modules);
  return modules;
}

ExpertWeights ExpertsIn(std::span<const Projection> mixture_modules) {
  const std::vector<const Weights*>& inputs = mixture_modules[kExpertInputs].matrices;
  return {inputs[0], inputs.size() > 1 ? inputs[1] : nullptr,
          mixture_modules[kExpertOutputs].matrices[0]};
}

Routes RecordRouter(const MixtureSpec& mixture, const Projection& router, Pass& pass) {
  return RecordRouting(mixture, router, pass).routes;
}

void RecordOps(const MixtureSpec& mixture, const BlockData& data, Pass& pass) {
  const std::span<const Projection> modules = data.modules;
  const Norm& norm = modules[kRouter].norm;
  ExpertsOp experts{.tokens = pass.inputs().tokens,
                    .input = pass.residual(),
                    .norm = norm,
                    .weights = ExpertsIn(modules),
                    .input_bias = modules[kExpertInputs].bias,
                    .output_bias = modules[kExpertOutputs].bias,
                    .activation = mixture.activation,
                    .output = pass.residual(),
                    .scale = mixture.scale,
                    .coarse_tokens = pass.inputs().coarse_tokens,
                    .input_bits = pass.inputs().input_bits};
  if (pass.wiring() == Wiring::kSandwich) return RecordSandwich(mixture, modules, experts, pass);

  // The shared expert reads the stream before the others add to it.
  float* shared = nullptr;
  if (mixture.shared)
    shared = RecordSharedInput(mixture, WithNorm(modules[kSharedInput], norm), pass);
  if (mixture.latent_size > 0) {
    experts.input = pass.Read(WithNorm(modules[kLatentDown], norm));
    experts.norm = {};
    experts.accumulate = false;
    experts.output = pass.Temporary<float>(mixture.latent_size);
  } else {
    experts.scale *= pass.model().residual_scale;
  }
  const float* logits = RecordRouted(mixture, modules[kRouter], experts, pass);
  if (mixture.latent_size > 0) pass.Write(modules[kLatentUp], experts.output);
  if (mixture.shared && mixture.shared_gate) RecordSharedGate(mixture, shared, logits, pass);
  if (mixture.shared) pass.Write(modules[kSharedOutput], shared);
}

}  // namespace bitsift::model
