// Gated DeltaNet: a convolution over the queries, keys and values, the delta rule, and a gated
// norm.

#include <initializer_list>

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum DeltaNetModule {
  kDeltaInputs,  // queries, keys, values and gates, in up to four matrices; then strengths and
                 // steps
  kDeltaConvolution,
  kDeltaRule,  // its parameters, and the norm of its result
  kDeltaOutput,
  kDeltaNetModules
};

constexpr int kStepMatrices = 2;

RecurrentSize SizeOf(const DeltaNetSpec& net) {
  const int64_t channels = 2 * net.shape.key_width() + net.shape.value_width();
  return {{static_cast<int>(channels), net.taps}, net.shape};
}

// The matrices of a tensor that holds `runs[i]` rows of each, for one key head after another.
void AddByKeyHead(const ModuleBuilder& builder, std::string_view name, TensorRole role,
                  int key_heads, std::initializer_list<int64_t> runs, ModuleSpec& module) {
  int64_t stride = 0;
  for (const int64_t run : runs) stride += run;
  const TensorSpec all = builder.Matrix(name, role, key_heads * stride, builder.hidden_size());
  int64_t first = 0;
  for (const int64_t run : runs) {
    module.stacks.push_back({{all, first, key_heads * run, run, stride}});
    first += run;
  }
}

ModuleSpec DeltaInputs(const DeltaNetSpec& net, const ModuleBuilder& builder) {
  const DeltaNetSpec::Names& names = net.names;
  const RecurrenceShape& shape = net.shape;
  const int64_t group = shape.heads / shape.key_heads;
  ModuleSpec module = builder.Reader(names.norm, {}, {}, false);
  const auto add = [&](std::string_view name, TensorRole role, int64_t rows) {
    module.stacks.push_back({TensorPart{builder.Matrix(name, role, rows, builder.hidden_size())}});
  };
  if (net.fuses_gates) {
    AddByKeyHead(
        builder, names.fused_qkv_and_gates, TensorRole::kLayerMatrix, shape.key_heads,
        {shape.key_size, shape.key_size, group * shape.value_size, group * shape.value_size},
        module);
  } else {
    add(names.qkv, TensorRole::kLayerMatrix, SizeOf(net).convolution.channels);
    add(names.gates, TensorRole::kLayerMatrix, shape.value_width());
  }
  if (net.fuses_steps) {
    AddByKeyHead(builder, names.fused_strengths_and_steps, TensorRole::kRouterMatrix,
                 shape.key_heads, {group, group}, module);
  } else {
    add(names.strengths, TensorRole::kRouterMatrix, shape.heads);
    add(names.steps, TensorRole::kRouterMatrix, shape.heads);
  }
  return module;
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const DeltaNetSpec& net, const ModuleBuilder& builder) {
  const DeltaNetSpec::Names& names = net.names;
  std::vector<ModuleSpec> modules(kDeltaNetModules);
  modules[kDeltaInputs] = DeltaInputs(net, builder);
  modules[kDeltaConvolution] =
      builder.Convolution(names.convolution, SizeOf(net).convolution, false);
  modules[kDeltaRule] = builder.Normed(ModuleRole::kInner, names.inner_norm, net.shape.value_size);
  modules[kDeltaRule].norm_weight[0].added = 0;  // unlike the model's other norms
  modules[kDeltaRule].parameters = {builder.Vector(names.log_rates, net.shape.heads),
                                    builder.Vector(names.step_biases, net.shape.heads)};
  modules[kDeltaOutput] = builder.Writer(names.output, net.shape.value_width(), false, {});
  return modules;
}

std::optional<BlockState> StateOf(const DeltaNetSpec& net) { return BlockState{SizeOf(net)}; }

void RecordOps(const DeltaNetSpec& net, const BlockData& data, Pass& pass) {
  const RecurrenceShape& shape = net.shape;
  const RecurrentSize size = SizeOf(net);
  const int64_t channels = size.convolution.channels;
  const int64_t stride = channels + shape.value_width();

  // The strengths and steps take a GEMM of their own only if one cannot hold all the matrices.
  const Projection& inputs = data.modules[kDeltaInputs];
  const bool one_gemm = inputs.matrices.size() <= kMaxFusedMatrices;
  const auto split = inputs.matrices.end() - (one_gemm ? 0 : kStepMatrices);
  const float* projected =
      pass.Read({.norm = inputs.norm, .matrices = {inputs.matrices.begin(), split}});
  const float* strengths =
      one_gemm ? Advanced(projected, stride)
               : pass.Read({.norm = inputs.norm, .matrices = {split, inputs.matrices.end()}});
  const int64_t step_width = int64_t{kStepMatrices} * shape.heads;
  const int64_t projected_width = stride + (one_gemm ? step_width : 0);

  const CausalConvOp convolution{.batch = data.state.batch,
                                 .shape = size.convolution,
                                 .input = projected,
                                 .stride = projected_width,
                                 .weights = data.modules[kDeltaConvolution].parameters,
                                 .activation = Activation::kSilu,
                                 .state = data.state.recurrent,
                                 .output = pass.Temporary<float>(channels)};
  pass.AddStateful(convolution);

  const Projection& rule = data.modules[kDeltaRule];
  RecurrenceOp op{.batch = data.state.batch,
                  .shape = shape,
                  .rule = RecurrenceRule::kDelta,
                  .tiled_heads = net.tiled_heads,
                  .queries = convolution.output,
                  .keys = Advanced(convolution.output, shape.key_width()),
                  .values = Advanced(convolution.output, 2 * shape.key_width()),
                  .stride = channels,
                  .steps = Advanced(strengths, shape.heads),
                  .strengths = strengths,
                  .step_stride = one_gemm ? projected_width : step_width,
                  .log_rates = rule.parameters,
                  .step_biases = Advanced(rule.parameters, shape.heads),
                  .state = data.state.recurrent,
                  .output = pass.Temporary<float>(shape.value_width())};
  op.state.first += static_cast<int>(size.convolution_floats());
  pass.AddStateful(op);
  pass.Add(GatedNormOp{.tokens = pass.inputs().tokens,
                       .width = shape.value_width(),
                       .group = shape.value_size,
                       .values = op.output,
                       .gates = Advanced(projected, channels),
                       .gate_stride = projected_width,
                       .norm = rule.norm,
                       .shares_weights = true});
  pass.Write(data.modules[kDeltaOutput], op.output);
}

}  // namespace bitsift::model
