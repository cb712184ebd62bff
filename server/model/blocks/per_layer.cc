// The two small blocks that end a layer of Gemma 4: its per-layer input, and its scale.

#include <numbers>

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum PerLayerModule { kPerLayerGate, kPerLayerOutput };

}  // namespace

std::vector<ModuleSpec> ModulesOf(const PerLayerInputSpec& input, const ModuleBuilder& builder) {
  const int size = builder.model().embedding.per_layer_size;
  return {builder.Reader({}, {&input.names.gate, 1}, {size}, false),
          builder.Writer(input.names.output, size, false, input.names.output_norm)};
}

void RecordOps(const PerLayerInputSpec& input, const BlockData& data, Pass& pass) {
  const int64_t size = pass.model().embedding.per_layer_size;
  LinearOp gate = pass.LinearOf(data.modules[kPerLayerGate], pass.residual());
  gate.activation = input.activation;
  gate.output = pass.Temporary<float>(size);
  // A per-layer input is the sum of two parts, which this brings back to the size of one.
  gate.scale = 1 / std::numbers::sqrt2_v<float>;
  pass.Add(gate);
  pass.Add(GateOp{.tokens = pass.inputs().tokens,
                  .width = size,
                  .values = gate.output,
                  .gates = Advanced(pass.per_layer_inputs(), input.index * size),
                  .gate_stride = pass.model().layer_count() * size});
  pass.Write(data.modules[kPerLayerOutput], gate.output);
}

std::vector<ModuleSpec> ModulesOf(const ScaleSpec& scale, const ModuleBuilder& builder) {
  return {ModuleSpec{{.parameters = {builder.Vector(scale.name, 1)}}}};
}

void RecordOps(const ScaleSpec& /*scale*/, const BlockData& data, Pass& pass) {
  pass.Add(GateOp{.tokens = pass.inputs().tokens,
                  .width = pass.model().hidden_size,
                  .values = pass.residual(),
                  .gates = data.modules[0].parameters,
                  .span = pass.model().hidden_size});
}

}  // namespace bitsift::model
