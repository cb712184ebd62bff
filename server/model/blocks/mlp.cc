// An MLP: one GEMM with the activation and any gate in its epilogue, and one back into the residual
// stream.

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum MlpModule { kMlpInput, kMlpOutput };

ModuleSpec MlpInputModule(const MlpSpec& mlp, const ModuleBuilder& builder) {
  const MlpSpec::Names& names = mlp.names;
  if (!mlp.gated) return builder.Reader(names.norm, names.input, {mlp.size}, mlp.bias);
  if (names.input.size() == 1)
    return builder.FusedReader(names.norm, names.input[0], 2, mlp.size, mlp.size, mlp.bias);
  return builder.Reader(names.norm, names.input, {mlp.size, mlp.size}, mlp.bias);
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const MlpSpec& mlp, const ModuleBuilder& builder) {
  return {MlpInputModule(mlp, builder),
          builder.Writer(mlp.names.output, mlp.size, mlp.bias, mlp.names.output_norm)};
}

void RecordOps(const MlpSpec& mlp, const BlockData& data, Pass& pass) {
  pass.Read(data.modules[kMlpInput], mlp.activation, mlp.gated);
  pass.WriteLastRead(data.modules[kMlpOutput]);
}

}  // namespace bitsift::model
