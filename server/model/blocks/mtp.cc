#include "server/model/blocks/mtp.h"

namespace bitsift::model {

ModuleSpec DescribeJoin(const JoinSpec& join, const ModuleBuilder& builder) {
  const int64_t width = builder.hidden_size();
  ModuleSpec module;
  for (const std::string_view norm : {join.embedding_norm, join.hidden_norm})
    module.parameters.push_back(builder.Normed(module.role, norm, width).norm_weight[0]);
  module.stacks = {
      {TensorPart{builder.Matrix(join.projection, TensorRole::kLayerMatrix, width, 2 * width)}}};
  return module;
}

void RecordJoin(const Projection& join, HiddenRows rows, Pass& pass) {
  const int tokens = pass.inputs().tokens;
  const int64_t width = pass.model().hidden_size;
  float* const pairs = pass.Temporary<float>(2 * width);
  float* const normed = pass.Temporary<float>(2 * width);
  const auto copy_half = [&](const float* from, const int32_t* from_rows, float* to) {
    pass.Add(CopyRowsOp{tokens, width, from, from_rows, to, nullptr, 2 * width});
  };
  copy_half(pass.residual(), nullptr, pairs);
  copy_half(rows.states, rows.slots, Advanced(pairs, width));
  // The halves are normed as rows of their own, and then get their weights.
  pass.Add(
      AddNormedOp{2 * tokens, width, pairs, pass.UnweightedNorm(), normed, /*accumulate=*/false});
  pass.Add(GateOp{tokens, 2 * width, normed, join.parameters});
  LinearOp projection = pass.LinearOf(join, normed);
  projection.output = pass.residual();
  pass.Add(projection);
  pass.EndBlock();
}

void RecordHiddenStates(const Norm& final_norm, const int32_t* tokens, int count, HiddenRows rows,
                        Pass& pass) {
  const int64_t width = pass.model().hidden_size;
  // A norm may overwrite its input, which the LM head has yet to read.
  float* const residuals = pass.Temporary<float>(width);
  float* const normed = pass.Temporary<float>(width);
  pass.Add(CopyRowsOp{count, width, pass.residual(), tokens, residuals, nullptr, width});
  pass.Add(AddNormedOp{count, width, residuals, final_norm, normed, /*accumulate=*/false});
  pass.Add(CopyRowsOp{count, width, normed, nullptr, rows.states, rows.slots, width});
  pass.EndBlock();
}

}  // namespace bitsift::model
