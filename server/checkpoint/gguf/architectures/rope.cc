#include "server/checkpoint/gguf/architectures/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

// The fraction times the whole is later rounded down, so the fraction is rounded up.
double RotaryFraction(int64_t part, int64_t whole) {
  const double fraction = static_cast<double>(part) / static_cast<double>(whole);
  return fraction == 1 ? 1 : std::nextafter(fraction, INFINITY);
}

absl::StatusOr<int64_t> ReadOriginalContext(GgufSettings& settings) {
  constexpr std::string_view kKey = "rope.scaling.original_context_length";
  return settings.GetSize(settings.Has(kKey) ? kKey : "context_length");
}

// Llama 3's RoPE scaling is stored as its result, a divisor for each frequency. That equals
// LongRoPE with the same factors at any length.
absl::StatusOr<Json> ScalingByTensors(GgufSettings& settings) {
  const auto [always, if_short, if_long] = kRopeTensors;
  const bool is_fixed = settings.file().tensors.contains(always);
  Json scaling = {{"rope_type", "longrope"}};
  for (const auto& [member, name] : {std::pair("short_factor", is_fixed ? always : if_short),
                                     std::pair("long_factor", is_fixed ? always : if_long)}) {
    ASSIGN_OR_RETURN(scaling[member], settings.ReadFactors(name));
    if (scaling[member].empty()) return Invalid("the tensor %s is missing", name);
  }
  ASSIGN_OR_RETURN(scaling["attention_factor"],
                   settings.Get<double>("rope.scaling.attn_factor", 1));
  ASSIGN_OR_RETURN(scaling[kOriginalContext], ReadOriginalContext(settings));
  return scaling;
}

// The converter writes one key for "attention_factor", which is YaRN's whole mscale, and for
// "attn_factor", which multiplies the default mscale. YaRN's mscale is at least 1, so a value
// below 1 is a multiplier. So is a value beside "extrapolation_factor", which is from the same
// dialect of settings as "attn_factor".
absl::Status AddYarnAttentionFactor(GgufSettings& settings, Json& scaling) {
  constexpr std::string_view kKey = "rope.scaling.yarn_attn_factor";
  if (!settings.Has(kKey)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const double value, settings.Get<double>(kKey));
  const bool multiplies = value < 1 || settings.Has("rope.scaling.yarn_ext_factor");
  scaling[multiplies ? "attn_factor" : "attention_factor"] = value;
  return absl::OkStatus();
}

absl::StatusOr<Json> ReadYarn(GgufSettings& settings, double factor) {
  Json scaling = {{"rope_type", "yarn"}, {"factor", factor}};
  ASSIGN_OR_RETURN(scaling[kOriginalContext], ReadOriginalContext(settings));
  RETURN_IF_ERROR(AddYarnAttentionFactor(settings, scaling));
  RETURN_IF_ERROR(settings.Copy<double>(
      {{"rope.scaling.yarn_beta_fast", "beta_fast"}, {"rope.scaling.yarn_beta_slow", "beta_slow"}},
      scaling));
  RETURN_IF_ERROR(settings.Copy<bool>({{"rope.scaling.yarn_truncate", "truncate"}}, scaling));
  return scaling;
}

// Null if there is none.
absl::StatusOr<Json> ReadRopeScaling(GgufSettings& settings) {
  ASSIGN_OR_RETURN(const auto kind, settings.Get<std::string_view>("rope.scaling.type", "linear"));
  ASSIGN_OR_RETURN(const double old_factor, settings.Get<double>("rope.scale_linear", 0));
  ASSIGN_OR_RETURN(double factor, settings.Get<double>("rope.scaling.factor", old_factor));
  if (factor == 0 || kind == "none") factor = 1;
  if (kind != "none" && kind != "linear" && kind != "yarn" && kind != "longrope") {
    return absl::UnimplementedError(absl::StrFormat(
        "RoPE scaling of type %s is not supported: expected linear, yarn or longrope",
        Quoted(kind)));
  }
  const auto& tensors = settings.file().tensors;
  if (tensors.empty() && kind != "yarn") {
    settings.MarkApplied("rope.scaling.attn_factor");
    return Json();
  }
  const bool has_factors = std::ranges::any_of(
      kRopeTensors, [&](std::string_view name) { return tensors.contains(name); });
  if (has_factors && factor != 1) {
    return absl::UnimplementedError(
        "RoPE scaling by both a factor and a tensor of factors is not supported");
  }
  if (has_factors || kind == "longrope") return ScalingByTensors(settings);
  if (kind == "yarn") return ReadYarn(settings, factor);
  return factor == 1 ? Json() : Json{{"rope_type", "linear"}, {"factor", factor}};
}

// Proportional RoPE is stored as a divisor of 1 for each pair that turns, and of 1e30 for the rest.
void RecognizeProportional(int64_t head_size, Json& rope) {
  const Json divisors = rope.value("short_factor", Json::array());
  const auto still = std::find(divisors.begin(), divisors.end(), 1e30F);
  const int64_t turning = still - divisors.begin();
  const int64_t pairs = std::ssize(divisors);
  if (turning == 0 || 2 * pairs != head_size || std::count(divisors.begin(), still, 1) != turning ||
      std::count(still, divisors.end(), 1e30F) != pairs - turning ||
      rope["long_factor"] != divisors || rope["attention_factor"] != 1 ||
      rope["partial_rotary_factor"] != 1) {
    return;
  }
  rope = {{"rope_type", "proportional"},
          {"rope_theta", rope["rope_theta"]},
          {"partial_rotary_factor", RotaryFraction(turning, pairs)}};
}

}  // namespace

absl::Status AddGgufRope(GgufSettings& settings, Json& config) {
  const GgufArchitecture& architecture = settings.architecture();
  const auto head_size = config["head_dim"].get<int64_t>();
  ASSIGN_OR_RETURN(
      const double base,
      settings.Get<double>("rope.freq_base", config.value(architecture.rope_base, 1e4)));
  config[architecture.rope_base] = base;
  constexpr std::string_view kWindowBase = "rope.freq_base_swa";
  if (settings.file().metadata.Get<double>(settings.FullKey(kWindowBase)).value_or(NAN) == base)
    settings.MarkApplied(kWindowBase);

  constexpr std::string_view kRotary = "rope.dimension_count";
  ASSIGN_OR_RETURN(const int64_t rotary_size, settings.Get<int64_t>(kRotary, head_size));
  if (rotary_size != head_size && architecture.permutes_qk) {
    return Invalid("\"%s\" must be a head's size, %d, but is %d", settings.FullKey(kRotary),
                   head_size, rotary_size);
  }
  config[architecture.rotary_fraction] = RotaryFraction(rotary_size, head_size);

  ASSIGN_OR_RETURN(const Json scaling, ReadRopeScaling(settings));
  if (scaling.contains("long_factor")) config[kOriginalContext] = scaling[kOriginalContext];
  Json& member = config["rope_scaling"];
  if (!scaling.is_null()) member.update(scaling);
  return absl::OkStatus();
}

absl::Status AddGgufRopeByLayerType(GgufSettings& settings, Json& config) {
  const auto window_size = config["head_dim"].get<int64_t>();
  const int64_t full_size = config.value("global_head_dim", window_size);
  Json read = {{"head_dim", full_size}, {"rope_theta", config.value("rope_theta", 1e4)}};
  RETURN_IF_ERROR(AddGgufRope(settings, read));
  config.erase("rope_theta");
  Json full = {{"rope_type", "default"},
               {"rope_theta", read["rope_theta"]},
               {"partial_rotary_factor", read["partial_rotary_factor"]}};

  Json window = full;
  window.update(
      config.value("rope_parameters", Json::object()).value("sliding_attention", Json::object()));
  RETURN_IF_ERROR(settings.Copy<double>({{"rope.freq_base_swa", "rope_theta"}}, window));
  if (constexpr std::string_view kRotary = "rope.dimension_count_swa"; settings.Has(kRotary)) {
    ASSIGN_OR_RETURN(const int64_t rotary_size, settings.GetSize(kRotary));
    window["partial_rotary_factor"] = RotaryFraction(rotary_size, window_size);
  }

  if (!read["rope_scaling"].is_null()) full.update(read["rope_scaling"]);
  RecognizeProportional(full_size, full);
  config["rope_parameters"] = {{"full_attention", full}, {"sliding_attention", window}};
  return absl::OkStatus();
}

absl::Status AddGgufQueryScaling(GgufSettings& settings, Json& config) {
  Json& scaling = config["rope_scaling"];
  RETURN_IF_ERROR(
      settings.Copy<double>({{"attention.temperature_scale", "llama_4_scaling_beta"}}, scaling));
  ASSIGN_OR_RETURN(const int64_t original, ReadOriginalContext(settings));
  scaling[kOriginalContext] = original;
  constexpr std::string_view kLength = "attention.temperature_length";
  ASSIGN_OR_RETURN(const int64_t length, settings.Get<int64_t>(kLength, original));
  if (length == original) return absl::OkStatus();
  return settings.Refuse(kLength, "it differs from the original context length");
}

}  // namespace bitsift::checkpoint
