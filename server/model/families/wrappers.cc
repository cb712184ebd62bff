#include "server/model/families/wrappers.h"

#include <array>
#include <nlohmann/json.hpp>

#include "server/model/families/config/config_reader.h"

namespace bitsift::model {
namespace {

constexpr std::string_view kTextSection = "text_config";

constexpr auto kWrappers = std::to_array<Wrapper>({
    // In this wrapper `transformers` does not cap the logits, so that setting's meaning is unclear.
    {"gemma3", "gemma3_text", true, "final_logit_softcapping"},
    {"gemma4", "gemma4_text", true},
    {"gemma4_unified", "gemma4_unified_text", true},
    {"idefics3", "llama"},
    {"kimi_k25", "deepseek_v3"},
    {"lfm2_vl", "lfm2", true},
    {"mistral3", "mistral", true},
    {"muse_glimmer", "muse_glimmer_text"},
    {"qwen2_vl", "qwen2_vl_text"},
    {"qwen2_5_vl", "qwen2_5_vl_text"},
    {"qwen3_vl", "qwen3_vl_text"},
    {"qwen3_vl_moe", "qwen3_vl_moe_text"},
    {"qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
    {"smolvlm", "llama"},
});

// Qwen2-VL's first files have the text model's settings at their top level.
bool IsFlat(const Json& config, const Wrapper& wrapper) {
  return wrapper.model_type.starts_with("qwen2") && !config.contains(kTextSection);
}

}  // namespace

std::span<const Wrapper> Wrappers() { return kWrappers; }

absl::StatusOr<Json> TextConfigOf(const Json& config, const Wrapper& wrapper) {
  const Json* section = &config;
  if (!IsFlat(config, wrapper)) {
    ASSIGN_OR_RETURN(section, GetSection(config, kTextSection));
  }
  if (!wrapper.unsupported.empty() && FindMember(*section, wrapper.unsupported) != nullptr)
    return Unsupported("\"%s\" is not supported", wrapper.unsupported);
  Json text = *section;
  const Json* type = FindMember(text, "model_type");
  if (type == nullptr || *type == wrapper.model_type) text["model_type"] = wrapper.text_type;
  return text;
}

absl::Status Wrap(const Json& config, const Wrapper& wrapper, ModelSpec& model) {
  // Either level may say so. A stored head that differs from the embedding is used all the same.
  ASSIGN_OR_RETURN(const bool tied,
                   GetMember<bool>(config, "tie_word_embeddings", wrapper.usually_tied));
  model.head.tied = model.head.tied || tied;
  if (!IsFlat(config, wrapper)) model.prunable.section = kTextSection;
  CheckpointNames& names = model.checkpoint;
  names.body = "model.language_model.";
  names.other_parts = {"mtp.",
                       "visual.",
                       "vision_tower.",
                       "multi_modal_projector.",
                       "mm_projector.",
                       "model.visual.",
                       "model.vision_",
                       "model.audio_",
                       "model.embed_vision.",
                       "model.embed_audio.",
                       "model.multi_modal_projector.",
                       "model.mm_projector.",
                       "model.connector."};
  names.aliases = {{"language_model.lm_head.", "lm_head."},
                   // As `transformers` saves Kimi K2.5.
                   {"language_model.model.blocks.", "model.language_model.layers."},
                   {"language_model.model.", names.body},
                   {"language_model.", names.body},
                   {"model.text_model.", names.body},
                   {names.body, names.body},
                   {"model.", names.body}};
  return absl::OkStatus();
}

}  // namespace bitsift::model
