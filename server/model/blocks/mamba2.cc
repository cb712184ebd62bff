// Mamba-2: one GEMM for all the inputs, a convolution over x, B and C, the scan, and a gated norm.

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum Mamba2Module {
  kMambaInputs,
  kMambaConvolution,
  kMambaScan,  // its parameters, and the norm of its result
  kMambaOutput,
  kMamba2Modules
};

RecurrentSize SizeOf(const Mamba2Spec& mamba) {
  const int64_t channels = mamba.shape.value_width() + 2 * mamba.shape.key_width();
  return {{static_cast<int>(channels), mamba.taps}, mamba.shape};
}

int64_t InputWidth(const Mamba2Spec& mamba) {
  return mamba.shape.value_width() + SizeOf(mamba).convolution.channels + mamba.shape.heads;
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const Mamba2Spec& mamba, const ModuleBuilder& builder) {
  const Mamba2Spec::Names& names = mamba.names;
  const int64_t width = mamba.shape.value_width();
  std::vector<ModuleSpec> modules(kMamba2Modules);
  modules[kMambaInputs] =
      builder.Reader(names.norm, {&names.input, 1}, {InputWidth(mamba)}, mamba.bias);
  modules[kMambaConvolution] =
      builder.Convolution(names.convolution, SizeOf(mamba).convolution, mamba.convolution_bias);
  modules[kMambaScan] = builder.Normed(ModuleRole::kInner, names.inner_norm, width);
  for (const std::string_view name : {names.log_rates, names.step_biases, names.skips})
    modules[kMambaScan].parameters.push_back(builder.Vector(name, mamba.shape.heads));
  modules[kMambaOutput] = builder.Writer(names.output, width, mamba.bias, {});
  return modules;
}

std::optional<BlockState> StateOf(const Mamba2Spec& mamba) { return BlockState{SizeOf(mamba)}; }

void RecordOps(const Mamba2Spec& mamba, const BlockData& data, Pass& pass) {
  const RecurrenceShape& shape = mamba.shape;
  const RecurrentSize size = SizeOf(mamba);
  const int64_t width = shape.value_width();
  const int64_t channels = size.convolution.channels;
  const float* projected = pass.Read(data.modules[kMambaInputs]);
  const CausalConvOp convolution{.batch = data.state.batch,
                                 .shape = size.convolution,
                                 .input = Advanced(projected, width),
                                 .stride = InputWidth(mamba),
                                 .weights = data.modules[kMambaConvolution].parameters,
                                 .bias = data.modules[kMambaConvolution].bias,
                                 .activation = Activation::kSilu,
                                 .state = data.state.recurrent,
                                 .output = pass.Temporary<float>(channels)};
  pass.AddStateful(convolution);

  const Projection& scan = data.modules[kMambaScan];
  RecurrenceOp op{.batch = data.state.batch,
                  .shape = shape,
                  .rule = RecurrenceRule::kMamba2,
                  .queries = Advanced(convolution.output, width + shape.key_width()),
                  .keys = Advanced(convolution.output, width),
                  .values = convolution.output,
                  .stride = channels,
                  .steps = Advanced(projected, width + channels),
                  .step_stride = InputWidth(mamba),
                  .log_rates = scan.parameters,
                  .step_biases = Advanced(scan.parameters, shape.heads),
                  .skips = Advanced(scan.parameters, int64_t{2} * shape.heads),
                  .state = data.state.recurrent,
                  .output = pass.Temporary<float>(width)};
  op.state.first += static_cast<int>(size.convolution_floats());
  pass.AddStateful(op);
  pass.Add(GatedNormOp{.tokens = pass.inputs().tokens,
                       .width = width,
                       .group = width / shape.key_heads,
                       .values = op.output,
                       .gates = projected,
                       .gate_stride = InputWidth(mamba),
                       .gates_first = true,
                       .norm = scan.norm});
  pass.Write(data.modules[kMambaOutput], op.output);
}

}  // namespace bitsift::model
