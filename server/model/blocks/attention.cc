// Attention: one GEMM for the queries, keys and values, attention over the KV cache, and one GEMM
// back into the residual stream.

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum AttentionModule { kQkv, kQueryNorm, kKeyNorm, kAttentionOutput, kAttentionModules };

ModuleSpec QkvModule(const AttentionSpec& attention, const ModuleBuilder& builder) {
  const AttentionSpec::Names& names = attention.names;
  const int64_t queries = attention.query_width();
  const int64_t keys = attention.kv_width();
  switch (attention.storage) {
    case AttentionSpec::QkvStorage::kConcatenated:
      return builder.Reader(names.norm, names.qkv, {queries + 2 * keys}, attention.qkv_bias);
    case AttentionSpec::QkvStorage::kByHead:
      DCHECK(queries == keys);
      return builder.FusedReader(names.norm, names.qkv[0], 3, queries, attention.head_size,
                                 attention.qkv_bias);
    case AttentionSpec::QkvStorage::kSeparate: break;
  }
  return builder.Reader(names.norm, names.qkv, {queries, keys, keys}, attention.qkv_bias);
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const AttentionSpec& attention, const ModuleBuilder& builder) {
  const AttentionSpec::Names& names = attention.names;
  std::vector<ModuleSpec> modules(kAttentionModules);
  modules[kQkv] = QkvModule(attention, builder);
  if (attention.qk_norm != AttentionSpec::QkNorm::kNone) {
    const bool all = attention.qk_norm == AttentionSpec::QkNorm::kAllHeads;
    modules[kQueryNorm] = builder.Normed(ModuleRole::kInnerNorm, names.query_norm,
                                         all ? attention.query_width() : attention.head_size);
    modules[kKeyNorm] = builder.Normed(ModuleRole::kInnerNorm, names.key_norm,
                                       all ? attention.kv_width() : attention.head_size);
  }
  modules[kAttentionOutput] = builder.Writer(names.output, attention.query_width(),
                                             attention.output_bias, names.output_norm);
  return modules;
}

std::optional<BlockState> StateOf(const AttentionSpec& attention) {
  return BlockState{{attention.heads, attention.kv_heads, attention.head_size}, attention.window};
}

void RecordOps(const AttentionSpec& attention, const BlockData& data, Pass& pass) {
  AttentionOp op{
      .batch = data.state.batch,
      .shape = {attention.heads, attention.kv_heads, attention.head_size, data.state.type},
      .qkv = pass.Read(data.modules[kQkv]),
      .query_norm = data.modules[kQueryNorm].norm,
      .key_norm = data.modules[kKeyNorm].norm,
      .norms_span_heads = attention.qk_norm == AttentionSpec::QkNorm::kAllHeads,
      .scale = attention.scale,
      .score_cap = attention.score_cap,
      .window = attention.window,
      .smoothing = data.state.smoothing,
      .cache = data.state.pages,
      .output = pass.Temporary<float>(attention.query_width())};
  if (attention.rope) pass.SetRope(*attention.rope, op);
  pass.AddStateful(op);
  pass.Write(data.modules[kAttentionOutput], op.output);
}

}  // namespace bitsift::model
