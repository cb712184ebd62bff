// A short convolution: one GEMM for its inputs and both gates, and one back into the residual
// stream.

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum ShortConvModule { kConvInputs, kConvWeights, kConvOutput };

}  // namespace

std::vector<ModuleSpec> ModulesOf(const ShortConvSpec& conv, const ModuleBuilder& builder) {
  const ShortConvSpec::Names& names = conv.names;
  const int64_t channels = conv.shape.channels;
  return {builder.Reader(names.norm, {&names.input, 1}, {3 * channels}, conv.bias),
          builder.Convolution(names.convolution, conv.shape, conv.bias),
          builder.Writer(names.output, channels, conv.bias, names.output_norm)};
}

std::optional<BlockState> StateOf(const ShortConvSpec& conv) {
  return BlockState{RecurrentSize{conv.shape}};
}

void RecordOps(const ShortConvSpec& conv, const BlockData& data, Pass& pass) {
  const int64_t channels = conv.shape.channels;
  const float* projected = pass.Read(data.modules[kConvInputs]);
  const CausalConvOp op{.batch = data.state.batch,
                        .shape = conv.shape,
                        .input = Advanced(projected, 2 * channels),
                        .input_gates = projected,
                        .output_gates = Advanced(projected, channels),
                        .stride = 3 * channels,
                        .weights = data.modules[kConvWeights].parameters,
                        .bias = data.modules[kConvWeights].bias,
                        .state = data.state.recurrent,
                        .output = pass.Temporary<float>(channels)};
  pass.AddStateful(op);
  pass.Write(data.modules[kConvOutput], op.output);
}

}  // namespace bitsift::model
