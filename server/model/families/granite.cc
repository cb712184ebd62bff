// Granite: Llama with a factor on the embedding, the scores, each block and the logits.

#include "server/model/families/decoder.h"
#include "server/model/families/families.h"

namespace bitsift::model {
namespace {

Decoder GraniteMoe() {
  Decoder decoder = LlamaDecoder();
  decoder.keys.mlp_bias = {};
  decoder.keys.experts = {8, {"num_experts_per_tok", 2}, {"intermediate_size", 11008}};
  decoder.mixture.names = {.norm = decoder.mlp.names.norm,
                           .router = "block_sparse_moe.router.layer",
                           .input = {"block_sparse_moe.input_linear"},
                           .output = "block_sparse_moe.output_linear"};
  return decoder;
}

absl::StatusOr<ModelSpec> ReadGraniteMoe(const Json& config) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, GraniteMoe()));
  ASSIGN_OR_RETURN(model.embedding.scale, GetPositive(config, "embedding_multiplier", 1));
  ASSIGN_OR_RETURN(model.residual_scale, GetPositive(config, "residual_multiplier", 1));
  ASSIGN_OR_RETURN(const double divisor, GetPositive(config, "logits_scaling", 1));
  model.head.scale = 1 / static_cast<float>(divisor);
  ASSIGN_OR_RETURN(const double scale, GetPositive(config, "attention_multiplier", 1));
  for (AttentionSpec* attention : BlocksOf<AttentionSpec>(model))
    attention->scale = static_cast<float>(scale);
  return model;
}

}  // namespace

std::vector<Family> GraniteFamilies() { return {{"granitemoe", ReadGraniteMoe}}; }

}  // namespace bitsift::model
