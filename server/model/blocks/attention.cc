// Attention: one GEMM for the queries, keys, values and any gates, attention over the KV cache, and
// one GEMM back into the residual stream.

#include "server/model/blocks/blocks.h"

namespace bitsift::model {
namespace {

enum AttentionModule { kQkv, kQueryNorm, kKeyNorm, kAttentionOutput, kAttentionModules };

KvSource SourceOf(const AttentionSpec& attention) {
  if (attention.kv_layer) return KvSource::kCache;
  return attention.values_from_keys ? KvSource::kKeys : KvSource::kKeysAndValues;
}

int GateWidth(const AttentionSpec& attention) {
  if (attention.gate == AttentionSpec::Gate::kNone) return 0;
  return attention.heads *
         (attention.gate == AttentionSpec::Gate::kEachHead ? 1 : attention.head_size);
}

ModuleSpec SeparateQkv(const AttentionSpec& attention, const ModuleBuilder& builder) {
  const AttentionSpec::Names& names = attention.names;
  std::vector<int64_t> rows = {attention.query_width()};
  if (SourceOf(attention) != KvSource::kCache) rows.push_back(attention.kv_width());
  if (SourceOf(attention) == KvSource::kKeysAndValues) rows.push_back(attention.kv_width());
  ModuleSpec module =
      builder.Reader(names.norm, std::span(names.qkv).first(rows.size()), rows, attention.qkv_bias);
  if (attention.gate == AttentionSpec::Gate::kNone) return module;

  DCHECK(!attention.qkv_bias);
  if (attention.gate == AttentionSpec::Gate::kInQueries) {
    const ModuleSpec both = builder.FusedReader(names.norm, names.qkv[0], 2, rows[0],
                                                attention.head_size, /*has_bias=*/false);
    module.stacks[0] = both.stacks[0];
    module.stacks.push_back(both.stacks[1]);
  } else {
    const bool is_small = attention.gate == AttentionSpec::Gate::kEachHead;
    module.stacks.push_back({TensorPart{
        builder.Matrix(names.gate, is_small ? TensorRole::kRouterMatrix : TensorRole::kLayerMatrix,
                       GateWidth(attention), builder.hidden_size())}});
  }
  return module;
}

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
  return SeparateQkv(attention, builder);
}

}  // namespace

std::vector<ModuleSpec> ModulesOf(const AttentionSpec& attention, const ModuleBuilder& builder) {
  const AttentionSpec::Names& names = attention.names;
  std::vector<ModuleSpec> modules(kAttentionModules);
  modules[kQkv] = QkvModule(attention, builder);
  if (attention.sinks) modules[kQkv].parameters = {builder.Vector(names.sinks, attention.heads)};
  const bool all = attention.qk_norm == AttentionSpec::QkNorm::kAllHeads;
  if (all || attention.qk_norm == AttentionSpec::QkNorm::kEachHead) {
    modules[kQueryNorm] = builder.Normed(ModuleRole::kInner, names.query_norm,
                                         all ? attention.query_width() : attention.head_size);
    if (!attention.kv_layer) {
      modules[kKeyNorm] = builder.Normed(ModuleRole::kInner, names.key_norm,
                                         all ? attention.kv_width() : attention.head_size);
    }
  }
  modules[kAttentionOutput] = builder.Writer(names.output, attention.query_width(),
                                             attention.output_bias, names.output_norm);
  return modules;
}

std::optional<BlockState> StateOf(const AttentionSpec& attention) {
  if (attention.kv_layer) return std::nullopt;
  return BlockState{AttentionShape{attention.heads, attention.kv_heads, attention.head_size},
                    attention.window};
}

void RecordOps(const AttentionSpec& attention, const BlockData& data, Pass& pass) {
  AttentionOp op{
      .batch = data.state.batch,
      .shape = {attention.heads, attention.kv_heads, attention.head_size, data.state.type},
      .qkv = pass.Read(data.modules[kQkv]),
      .source = SourceOf(attention),
      .extra_width = GateWidth(attention),
      .query_norm = data.modules[kQueryNorm].norm,
      .key_norm = data.modules[kKeyNorm].norm,
      .norms_span_heads = attention.qk_norm == AttentionSpec::QkNorm::kAllHeads,
      .scale = attention.scale,
      .score_cap = attention.score_cap,
      .sinks = data.modules[kQkv].parameters,
      .window = attention.window,
      .smoothing = data.state.smoothing,
      .cache = data.state.pages,
      .page_gap = data.state.page_gap,
      .output = pass.Temporary<float>(attention.query_width())};
  if (attention.qk_norm == AttentionSpec::QkNorm::kEachHeadUnweighted)
    op.query_norm = op.key_norm = pass.UnweightedNorm();
  if (attention.value_norm && !attention.kv_layer) op.value_norm = pass.UnweightedNorm();
  if (attention.rope) pass.SetRope(*attention.rope, op);
  if (attention.kv_layer) {
    pass.Add(op);
  } else {
    pass.AddStateful(op);
  }
  if (op.extra_width > 0) {
    pass.Add(GateOp{.tokens = pass.inputs().tokens,
                    .width = attention.query_width(),
                    .values = op.output,
                    .gates = Advanced(op.qkv, op.row_width() - op.extra_width),
                    .gate_stride = op.row_width(),
                    .span = attention.query_width() / op.extra_width,
                    .function = attention.gate_function});
  }
  pass.Write(data.modules[kAttentionOutput], op.output);
}

}  // namespace bitsift::model
