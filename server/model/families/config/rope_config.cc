// Frequencies are rounded to float where `transformers` rounds them. That is not the
// most exact, but far into a context the difference shows, and models were trained this way.

#include "server/model/families/config/rope_config.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace bitsift::model {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kShare = "partial_rotary_factor";
constexpr const char* kQueryScaling = "llama_4_scaling_beta";

// "finetuned" is a remark in the first YaRN checkpoints, and changes nothing.
constexpr auto kKnownSettings = std::to_array<std::string_view>(
    {"rope_type", "type", "rope_theta", kShare, kOriginalContext, "factor", "low_freq_factor",
     "high_freq_factor", "attention_factor", "attn_factor", "mscale", "mscale_all_dim", "beta_fast",
     "beta_slow", "truncate", "finetuned", "short_factor", "long_factor"});

bool IsKnown(std::string_view setting, const RopeKeys& keys) {
  if (setting.starts_with("mrope_") || setting == "interleaved") return keys.has_mrope;
  // The second is a copy of the model's own setting.
  if (setting == kQueryScaling || setting == "max_position_embeddings") return keys.scales_queries;
  return std::ranges::count(kKnownSettings, setting) > 0;
}

// What each kind of scaling starts from.
struct Unscaled {
  double base;
  int size;  // the elements of a head that turn
  double context;
  double original_context;

  float Period(size_t pair) const {
    return std::pow(static_cast<float>(base), static_cast<float>(2 * pair) / size);
  }
};

absl::Status ScaleLinearly(const Json& settings, Rope& rope) {
  ASSIGN_OR_RETURN(const double factor, GetPositive(settings, "factor"));
  for (float& frequency : rope.frequencies) frequency /= static_cast<float>(factor);
  return absl::OkStatus();
}

// Slows the pairs that turned only a few times within the original context, and blends into those
// that turned often, which stay.
absl::Status ScaleAsLlama3(const Json& settings, const Unscaled& unscaled, Rope& rope) {
  ASSIGN_OR_RETURN(const double factor, GetPositive(settings, "factor"));
  ASSIGN_OR_RETURN(const double few, GetPositive(settings, "low_freq_factor"));
  ASSIGN_OR_RETURN(const double often, GetPositive(settings, "high_freq_factor"));
  for (float& frequency : rope.frequencies) {
    const double turns = unscaled.original_context * frequency / (2 * std::numbers::pi);
    if (turns >= often) continue;
    const double blend = turns > few ? (turns - few) / (often - few) : 0;
    frequency = static_cast<float>(std::lerp(frequency / factor, frequency, blend));
  }
  return absl::OkStatus();
}

absl::Status ReadYarnMagnitudes(const Json& settings, double factor, Rope& rope) {
  const auto magnitude = [&](double strength) {
    return factor > 1 ? 1 + 0.1 * strength * std::log(factor) : 1;
  };
  ASSIGN_OR_RETURN(const double above, GetMember<double>(settings, "mscale", 0));
  ASSIGN_OR_RETURN(const double below, GetMember<double>(settings, "mscale_all_dim", 0));
  ASSIGN_OR_RETURN(const double extra, GetPositive(settings, "attn_factor", 1));
  const double usual =
      above != 0 && below != 0 ? magnitude(above) / magnitude(below) : magnitude(1);
  ASSIGN_OR_RETURN(rope.magnitude, GetPositive(settings, "attention_factor", usual * extra));
  rope.latent_score_factor = magnitude(below) * magnitude(below);
  return absl::OkStatus();
}

// As Llama 3's, but the blend is linear in a pair's index, and scores grow.
absl::Status ScaleAsYarn(const Json& settings, const Unscaled& unscaled, Rope& rope) {
  ASSIGN_OR_RETURN(const double factor,
                   GetPositive(settings, "factor", unscaled.context / unscaled.original_context));
  ASSIGN_OR_RETURN(const double often, GetPositive(settings, "beta_fast", 32));
  ASSIGN_OR_RETURN(const double few, GetPositive(settings, "beta_slow", 1));
  ASSIGN_OR_RETURN(const bool truncate, GetMember<bool>(settings, "truncate", true));
  RETURN_IF_ERROR(ReadYarnMagnitudes(settings, factor, rope));
  rope.stretched_context = unscaled.original_context * factor;

  const auto pair_that_turns = [&](double times) {
    return unscaled.size * std::log(unscaled.original_context / (times * 2 * std::numbers::pi)) /
           (2 * std::log(unscaled.base));
  };
  const double fast = pair_that_turns(often);
  const double slow = pair_that_turns(few);
  const double first = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncate ? std::ceil(slow) : slow, unscaled.size - 1.0);
  const auto width = static_cast<float>(first == last ? 0.001 : last - first);
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const float kept = 1 - std::clamp((i - static_cast<float>(first)) / width, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * unscaled.Period(i));
    rope.frequencies[i] = slowed * (1 - kept) + rope.frequencies[i] * kept;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> SlowEachPair(const Json& settings, std::string_view key,
                                                const Unscaled& unscaled, size_t pairs) {
  const Json* factors = FindMember(settings, key);
  const auto is_positive = [](const Json& factor) { return factor.is_number() && factor > 0; };
  if (factors == nullptr || !factors->is_array() || factors->size() != pairs ||
      !std::ranges::all_of(*factors, is_positive)) {
    return Invalid("\"%s\" must be a list of %d positive numbers", key, pairs);
  }
  std::vector<float> frequencies(pairs);
  for (size_t i = 0; i < pairs; ++i) {
    frequencies[i] = 1 / ((*factors)[i].get<float>() * unscaled.Period(i));
  }
  return frequencies;
}

absl::Status ScaleAsLongRope(const Json& settings, const Unscaled& unscaled, Rope& rope) {
  const size_t pairs = rope.frequencies.size();
  const double original = unscaled.original_context;
  ASSIGN_OR_RETURN(rope.frequencies, SlowEachPair(settings, "short_factor", unscaled, pairs));
  ASSIGN_OR_RETURN(rope.long_frequencies, SlowEachPair(settings, "long_factor", unscaled, pairs));
  // Llama 3's scaling comes from a GGUF file as two equal lists, which need no second table.
  if (rope.long_frequencies == rope.frequencies) rope.long_frequencies.clear();
  rope.short_context = static_cast<int>(std::clamp<double>(original, 1, INT_MAX));
  ASSIGN_OR_RETURN(const double factor,
                   GetPositive(settings, "factor", unscaled.context / original));
  const double usual = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1;
  ASSIGN_OR_RETURN(rope.magnitude, GetPositive(settings, "attention_factor", usual));
  return absl::OkStatus();
}

// The pairs and their frequencies are those of the whole head, and only the first of them turn.
absl::Status ScaleProportionally(const Json& settings, Rope& rope) {
  ASSIGN_OR_RETURN(const double share, GetPositive(settings, kShare, 1));
  ASSIGN_OR_RETURN(const double factor, GetPositive(settings, "factor", 1));
  if (share > 1) return Invalid("\"%s\" must be at most 1, but is %g", kShare, share);
  const auto turning = static_cast<size_t>(share * static_cast<double>(rope.frequencies.size()));
  for (size_t i = 0; i < rope.frequencies.size(); ++i)
    rope.frequencies[i] = i < turning ? rope.frequencies[i] / static_cast<float>(factor) : 0;
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadKind(const Json& settings, const RopeKeys& keys) {
  const auto has = [&](std::string_view key) { return FindMember(settings, key) != nullptr; };
  if ((has("factor") || has("long_factor")) && !has("rope_type") && !has("type")) {
    return Invalid("it has a factor, but no \"rope_type\" to say how it applies");
  }
  ASSIGN_OR_RETURN(const std::string old_kind, GetMember<std::string>(settings, "type", "default"));
  ASSIGN_OR_RETURN(std::string kind, GetMember<std::string>(settings, "rope_type", old_kind));
  // The first Phi-3 checkpoints call LongRoPE "su" or "yarn".
  if (kind == "su" || (kind == "yarn" && has("long_factor"))) return "longrope";
  if (kind == "mrope" && keys.has_mrope) return "default";
  return kind;
}

absl::Status Scale(std::string_view kind, const Json& settings, const Unscaled& unscaled,
                   Rope& rope) {
  if (kind == "longrope") return ScaleAsLongRope(settings, unscaled, rope);
  if (kind == "yarn") return ScaleAsYarn(settings, unscaled, rope);
  if (kind == "llama3") return ScaleAsLlama3(settings, unscaled, rope);
  if (kind == "linear") return ScaleLinearly(settings, rope);
  if (kind == "proportional") return ScaleProportionally(settings, rope);
  if (kind == "default") return absl::OkStatus();
  return Unsupported(
      "the type \"%s\" is not supported: expected default, linear, llama3, yarn, longrope or "
      "proportional",
      kind);
}

absl::StatusOr<int> ReadSize(const Json& config, const Json& settings, const RopeKeys& keys,
                             int head_size) {
  const bool may_be_partial = !keys.share.key.empty();
  const std::string_view old_key = may_be_partial ? keys.share.key : kShare;
  ASSIGN_OR_RETURN(const double old_share, GetPositive(config, old_key, keys.share.fallback));
  ASSIGN_OR_RETURN(const double share, GetPositive(settings, kShare, old_share));
  if (share != 1 && !may_be_partial) {
    return Unsupported("a \"%s\" other than 1 is not supported in this architecture", kShare);
  }
  if (share > 1 || head_size * share < 2) {
    return Invalid("\"%s\" must turn from 2 to all %d elements of a head, but is %g",
                   settings.contains(kShare) ? kShare : old_key, head_size, share);
  }
  return static_cast<int>(head_size * share);
}

absl::StatusOr<Rope> ReadRope(const Json& config, const Json& settings, const RopeKeys& keys,
                              const Setting<double>& old_base, int head_size, int context) {
  const absl::StatusOr<std::string> kind = ReadKind(settings, keys);
  RETURN_IF_ERROR(WithContext(kind.status(), "RoPE scaling"));
  Unscaled unscaled{.size = head_size, .context = static_cast<double>(context)};
  if (*kind != "proportional") {
    ASSIGN_OR_RETURN(unscaled.size, ReadSize(config, settings, keys, head_size));
  }
  ASSIGN_OR_RETURN(unscaled.base, GetPositive(config, old_base.key, old_base.fallback));
  ASSIGN_OR_RETURN(unscaled.base, GetPositive(settings, "rope_theta", unscaled.base));
  double& original = unscaled.original_context;
  original = keys.original_context > 0 ? keys.original_context : context;
  ASSIGN_OR_RETURN(original, GetPositive(settings, kOriginalContext, original));
  ASSIGN_OR_RETURN(original, GetPositive(config, kOriginalContext, original));

  Rope rope;
  for (int i = 0; 2 * i < unscaled.size; ++i) rope.frequencies.push_back(1 / unscaled.Period(i));
  RETURN_IF_ERROR(WithContext(Scale(*kind, settings, unscaled, rope), "RoPE scaling"));
  ASSIGN_OR_RETURN(const double strength, GetUnlessOff(settings, Setting<double>{kQueryScaling}));
  if (strength > 0) {
    rope.query_scaling = {static_cast<float>(strength),
                          static_cast<int>(std::clamp<double>(original, 1, INT_MAX))};
  }
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_null() && !IsKnown(key, keys)) {
      return Unsupported("the RoPE setting \"%s\" is not supported", key);
    }
  }
  // At any position that an int can hold. The cosine of an infinite angle is NaN.
  const auto is_finite = [](float frequency) { return std::isfinite(frequency * 0x1p31F); };
  if (!std::ranges::all_of(rope.frequencies, is_finite) ||
      !std::ranges::all_of(rope.long_frequencies, is_finite)) {
    return Invalid("the RoPE settings give an angle that is not finite");
  }
  return rope;
}

absl::StatusOr<Json> GetObject(const Json& parent, std::string_view key) {
  const Json* found = FindMember(parent, key);
  if (found == nullptr) return Json::object();
  if (!found->is_object()) return Invalid("\"%s\" must be an object", key);
  return *found;
}

}  // namespace

absl::StatusOr<std::vector<Rope>> ReadRopes(const Json& config, const RopeKeys& keys, int head_size,
                                            int context) {
  ASSIGN_OR_RETURN(Json settings, GetObject(config, "rope_parameters"));
  ASSIGN_OR_RETURN(const Json scaling, GetObject(config, "rope_scaling"));
  // Defaults by type of layer stay under an old key, which only ever scales the full layers.
  if (settings.empty() && (scaling.empty() || !keys.window_base.key.empty())) {
    ASSIGN_OR_RETURN(settings, ParseJsonObject(keys.defaults));
  }
  std::vector<Rope> ropes(1);
  if (!keys.window_base.key.empty()) {
    for (const auto& [key, value] : settings.items()) {
      // Laguna's files repeat their full layers' original context here.
      if (key == "full_attention" || key == "sliding_attention" || key == kOriginalContext)
        continue;
      return Invalid("\"rope_parameters\" must be given by type of layer, but has \"%s\"", key);
    }
    ASSIGN_OR_RETURN(const Json window, GetObject(settings, "sliding_attention"));
    ASSIGN_OR_RETURN(ropes.emplace_back(),
                     ReadRope(config, window, keys, keys.window_base, head_size, context));
    ASSIGN_OR_RETURN(settings, GetObject(settings, "full_attention"));
  }
  // People add the old key to a file that has the new one, to lengthen its context.
  if (FindMember(scaling, "type") != nullptr) settings.erase("rope_type");
  settings.update(scaling);
  ASSIGN_OR_RETURN(ropes[0], ReadRope(config, settings, keys, keys.base, head_size, context));
  return ropes;
}

}  // namespace bitsift::model
