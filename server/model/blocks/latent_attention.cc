// Latent attention: GEMMs for the queries and the latent, one operation that attends in the
// latent's space, and one GEMM back into the residual stream.

#include <array>

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

StackLayout HeadStack(const ModuleBuilder& builder, std::string_view name, int heads, int64_t rows,
                      int64_t columns) {
  TensorSpec all = builder.Matrix(name, TensorRole::kLayerMatrix, heads * rows, columns);
  all.slices = heads;
  StackLayout parts;
  for (int head = 0; head < heads; ++head) parts.push_back({all, head * rows, rows});
  return parts;
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const LatentAttentionSpec& attention,
                                  const ModuleBuilder& builder) {
  const LatentAttentionSpec::Names& names = attention.names;
  const LatentShape& shape = attention.shape;
  const int64_t query_width = int64_t{shape.heads} * (shape.key_size + shape.rope_size);
  const int rank = attention.query_rank;
  std::vector<ModuleSpec> modules(kLatentModules);
  modules[kLatentInputs] = builder.Reader(
      names.norm, std::array{rank > 0 ? names.query_latent : names.query, names.latent},
      {rank > 0 ? rank : query_width, shape.latent_size + shape.rope_size}, false);
  if (rank > 0) {
    modules[kQueryExpansion] = builder.Normed(ModuleRole::kInner, names.query_norm, rank);
    modules[kQueryExpansion].stacks = {{TensorPart{
        builder.Matrix(names.query_expansion, TensorRole::kLayerMatrix, query_width, rank)}}};
  }
  modules[kKeyExpansion] = builder.Normed(ModuleRole::kInner, names.latent_norm, shape.latent_size);
  modules[kKeyExpansion].stacks = {
      HeadStack(builder, names.key_expansion, shape.heads, shape.latent_size, shape.key_size)};
  modules[kValueExpansion].stacks = {
      HeadStack(builder, names.value_expansion, shape.heads, shape.value_size, shape.latent_size)};
  modules[kLatentOutput] =
      builder.Writer(names.output, int64_t{shape.heads} * shape.value_size, false, {});
  return modules;
}

std::optional<BlockState> StateOf(const LatentAttentionSpec& attention) {
  return BlockState{attention.shape};
}

void RecordOps(const LatentAttentionSpec& attention, const BlockData& data, Pass& pass) {
  // Each result is the dense input of another operation, so the two cannot share a GEMM.
  const Projection& inputs = data.modules[kLatentInputs];
  const auto read = [&](size_t matrix) {
    return pass.Read({.norm = inputs.norm, .matrices = {inputs.matrices[matrix]}});
  };
  LatentAttentionOp op{
      .batch = data.state.batch,
      .shape = attention.shape,
      .queries = read(0),
      .latents = read(1),
      .latent_norm = data.modules[kKeyExpansion].norm,
      .key_expansion = data.modules[kKeyExpansion].matrices[0],
      .value_expansion = data.modules[kValueExpansion].matrices[0],
      .rope = pass.RopeTableOf(attention.rope),
      .interleaved = attention.interleaved_rope,
      .scale = attention.scale,
      .query_scaling = pass.model().ropes[attention.rope].query_scaling,
      .cache = data.state.pages,
      .page_gap = data.state.page_gap,
      .output = pass.Temporary<float>(int64_t{attention.shape.heads} * attention.shape.value_size),
      .coarse_tokens = pass.inputs().coarse_tokens,
      .input_bits = pass.inputs().input_bits};
  op.shape.kv_type = LatentKvType(data.state.type);
  op.latent_norm.epsilon = attention.epsilon;
  if (attention.query_rank > 0) {
    Projection expansion = data.modules[kQueryExpansion];
    expansion.norm.epsilon = attention.epsilon;
    op.queries = pass.Multiply(expansion, op.queries);
  }
  pass.AddStateful(op);
  pass.Write(data.modules[kLatentOutput], op.output);
}

}  // namespace bitsift::model
