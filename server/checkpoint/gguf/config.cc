#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/architectures.h"
#include "server/checkpoint/gguf/gguf.h"

namespace bitsift::checkpoint {
namespace {

// These only bound the work here: the model's own limits are checked with its config.json.
constexpr int64_t kMaxLayers = 1 << 16;
constexpr int64_t kMaxRopeFactors = 1 << 16;

// Keys that do not affect the logits.
constexpr std::array kHarmlessKeys = {"vocab_size", "tensor_data_layout", "pooling_type",
                                      "rope.scaling.finetuned",
                                      "rope.scaling.original_context_length"};

// Keys that we do not apply in every architecture, with a value at which they change nothing.
constexpr std::pair<std::string_view, double> kNeutralValues[] = {
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.sliding_window", 0},
    {"expert_count", 0},
    {"expert_gating_func", 1},  // softmax
    {"expert_group_count", 0},
    {"expert_group_count", 1},
    {"expert_group_used_count", 0},
    {"expert_group_used_count", 1},
    {"expert_shared_feed_forward_length", 0},
    {"expert_used_count", 0},
    {"expert_weights_scale", 1},
    {"nextn_predict_layers", 0},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"rope.scaling.yarn_log_multiplier", 0},
};

// Keys outside the architecture's that rotate the weights, and so call for rotating their inputs.
constexpr std::string_view kRotationKeys = "prism.hadamard.";

// Ollama's own conversion of Gemma 3 leaves out the RoPE scaling and the chat template.
constexpr const char* kOllamaGemmaKey = "gemma3.rope.global.freq_base";

// Translates GGUF metadata to a config.json. Given no tensors, it checks only the keys.
class ConfigMaker {
 public:
  ConfigMaker(const Gguf& gguf, const GgufArchitecture& architecture)
      : gguf_(gguf),
        architecture_(architecture),
        prefix_(std::string(architecture.name) + "."),
        config_(Json::parse(architecture.defaults)) {}

  absl::StatusOr<Json> Make() && {
    if (gguf_.metadata.Has(kOllamaGemmaKey)) {
      return absl::UnimplementedError(
          "Ollama's conversion of Gemma 3 is not supported: use a file made by llama.cpp");
    }
    RETURN_IF_ERROR(CopyKeys());
    if (!gguf_.tensors.empty()) RETURN_IF_ERROR(AddWhatTensorsShow());
    RETURN_IF_ERROR(AddHeads());
    if (!architecture_.rope_base.empty()) RETURN_IF_ERROR(AddRope());
    if (architecture_.full_attention_period > 0) RETURN_IF_ERROR(AddLayerTypes());
    RETURN_IF_ERROR(RefuseOtherKeys());
    config_["model_type"] = ModelType();
    return std::move(config_);
  }

 private:
  std::string FullKey(std::string_view key) const { return prefix_ + std::string(key); }
  bool Has(std::string_view key) const { return gguf_.metadata.Has(FullKey(key)); }

  // Reads a key of the architecture, and records it as applied, for RefuseOtherKeys.
  template <typename T>
  absl::StatusOr<T> Get(std::string_view key, std::optional<T> fallback = std::nullopt) {
    applied_.insert(FullKey(key));
    return gguf_.metadata.Get<T>(FullKey(key), fallback);
  }

  // Copies each of `keys` that the file has to its member of `target`.
  template <typename T>
  absl::Status Copy(const GgufNameMap& keys, Json& target) {
    for (const auto& [key, member] : keys) {
      if (!Has(key)) continue;
      ASSIGN_OR_RETURN(target[member], Get<T>(key));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> GetSize(std::string_view key, int64_t most = INT32_MAX) {
    ASSIGN_OR_RETURN(const int64_t size, Get<int64_t>(key));
    if (size >= 1 && size <= most) return size;
    return Invalid("\"%s\" must be from 1 to %d, but is %d", FullKey(key), most, size);
  }

  absl::Status CopyKeys() {
    for (const auto& [key, member] : architecture_.sizes) {
      ASSIGN_OR_RETURN(config_[member], GetSize(key));
    }
    for (const auto& [key, member] : architecture_.optional_sizes) {
      ASSIGN_OR_RETURN(const int64_t size, Get<int64_t>(key, 0));
      if (size != 0) config_[member] = size;
    }
    RETURN_IF_ERROR(Copy<double>(architecture_.numbers, config_));
    return Copy<bool>(architecture_.flags, config_);
  }

  std::string_view ModelType() const {
    if (!architecture_.with_experts.empty() && config_.contains("num_local_experts")) {
      return architecture_.with_experts;
    }
    if (!architecture_.with_window.empty() && config_.contains("sliding_window")) {
      return architecture_.with_window;
    }
    return architecture_.model_type;
  }

  absl::Status AddWhatTensorsShow() {
    const auto& tensors = gguf_.tensors;
    const auto embedding = tensors.find("token_embd.weight");
    if (embedding == tensors.end()) return Invalid("the tensor token_embd.weight is missing");
    config_["vocab_size"] = embedding->second.shape[0];
    config_["tie_word_embeddings"] = !tensors.contains("output.weight");
    config_["attention_bias"] = tensors.contains("blk.0.attn_output.bias");
    config_["mlp_bias"] = tensors.contains("blk.0.ffn_down.bias");
    return absl::OkStatus();
  }

  absl::Status AddHeads() {
    ASSIGN_OR_RETURN(const int64_t width, GetSize("embedding_length"));
    ASSIGN_OR_RETURN(const int64_t heads, GetSize("attention.head_count"));
    ASSIGN_OR_RETURN(head_size_, ReadHeadSize(gguf_.metadata, architecture_));
    applied_.insert({FullKey("attention.key_length"), FullKey("attention.value_length")});
    config_["head_dim"] = head_size_;
    config_.emplace("num_key_value_heads", heads);
    if (architecture_.layers_of_largest_gemma > 0) {
      const bool is_largest = config_["num_hidden_layers"] == architecture_.layers_of_largest_gemma;
      config_["query_pre_attn_scalar"] = is_largest ? width / heads : head_size_;
    }
    return absl::OkStatus();
  }

  // The divisors of RoPE's frequencies that a tensor holds; none if there is no such tensor.
  absl::StatusOr<std::vector<float>> ReadFactors(std::string_view name) const {
    const auto found = gguf_.tensors.find(name);
    if (found == gguf_.tensors.end()) return std::vector<float>();
    const Gguf::Tensor& tensor = found->second;
    if (tensor.type->name != "F32" || tensor.shape.size() != 1 ||
        tensor.shape[0] > kMaxRopeFactors) {
      return Invalid("the tensor %s must be a short vector of F32", name);
    }
    std::vector<float> factors(tensor.shape[0]);
    std::memcpy(factors.data(), tensor.data.data(), tensor.data.size());
    if (!std::ranges::all_of(factors, [](float x) { return std::isnormal(x) && x > 0; })) {
      return Invalid("the tensor %s must hold positive numbers", name);
    }
    return factors;
  }

  absl::Status AddRope() {
    ASSIGN_OR_RETURN(base_,
                     Get<double>("rope.freq_base", config_.value(architecture_.rope_base, 1e4)));
    config_[architecture_.rope_base] = base_;
    ASSIGN_OR_RETURN(const int64_t rotary_dim, Get<int64_t>("rope.dimension_count", head_size_));
    if (rotary_dim != head_size_ && architecture_.permutes_qk) {
      return Invalid("\"%s\" must be a head's size, %d, but is %d", FullKey("rope.dimension_count"),
                     head_size_, rotary_dim);
    }
    // The fraction times the head size is later rounded down, so the fraction is rounded up.
    const double fraction = static_cast<double>(rotary_dim) / static_cast<double>(head_size_);
    config_[architecture_.rotary_fraction] = fraction == 1 ? 1 : std::nextafter(fraction, 1);
    ASSIGN_OR_RETURN(config_["rope_scaling"], RopeScaling());
    return absl::OkStatus();
  }

  absl::StatusOr<Json> RopeScaling() {
    ASSIGN_OR_RETURN(const auto kind, Get<std::string_view>("rope.scaling.type", "linear"));
    ASSIGN_OR_RETURN(const double old_factor, Get<double>("rope.scale_linear", 0));
    ASSIGN_OR_RETURN(double factor, Get<double>("rope.scaling.factor", old_factor));
    if (factor == 0 || kind == "none") factor = 1;
    if (kind != "none" && kind != "linear" && kind != "yarn" && kind != "longrope") {
      return absl::UnimplementedError(absl::StrFormat(
          "RoPE scaling of type %s is not supported: expected linear, yarn or longrope",
          Quoted(kind)));
    }
    if (gguf_.tensors.empty() && kind != "yarn") {
      applied_.insert(FullKey("rope.scaling.attn_factor"));
      return Json();
    }
    const bool has_factors = std::ranges::any_of(
        kRopeTensors, [this](std::string_view name) { return gguf_.tensors.contains(name); });
    if (has_factors && factor != 1) {
      return absl::UnimplementedError(
          "RoPE scaling by both a factor and a tensor of factors is not supported");
    }
    if (has_factors || kind == "longrope") return ScalingByTensors();
    if (kind == "yarn") return Yarn(factor);
    return factor == 1 ? Json() : Json{{"rope_type", "linear"}, {"factor", factor}};
  }

  absl::StatusOr<int64_t> OriginalContext() {
    constexpr std::string_view kKey = "rope.scaling.original_context_length";
    return GetSize(Has(kKey) ? kKey : "context_length");
  }

  // Llama 3's RoPE scaling is stored as its result, a divisor for each frequency. That equals
  // LongRoPE with the same factors at any length.
  absl::StatusOr<Json> ScalingByTensors() {
    const auto [always, if_short, if_long] = kRopeTensors;
    const bool is_fixed = gguf_.tensors.contains(always);
    Json scaling = {{"rope_type", "longrope"}};
    for (const auto& [member, name] : {std::pair("short_factor", is_fixed ? always : if_short),
                                       std::pair("long_factor", is_fixed ? always : if_long)}) {
      ASSIGN_OR_RETURN(scaling[member], ReadFactors(name));
      if (scaling[member].empty()) return Invalid("the tensor %s is missing", name);
    }
    ASSIGN_OR_RETURN(scaling["attention_factor"], Get<double>("rope.scaling.attn_factor", 1));
    ASSIGN_OR_RETURN(scaling["original_max_position_embeddings"], OriginalContext());
    config_["original_max_position_embeddings"] = scaling["original_max_position_embeddings"];
    return scaling;
  }

  absl::StatusOr<Json> Yarn(double factor) {
    Json scaling = {{"rope_type", "yarn"}, {"factor", factor}};
    ASSIGN_OR_RETURN(scaling["original_max_position_embeddings"], OriginalContext());
    RETURN_IF_ERROR(AddYarnAttentionFactor(scaling));
    RETURN_IF_ERROR(Copy<double>({{"rope.scaling.yarn_beta_fast", "beta_fast"},
                                  {"rope.scaling.yarn_beta_slow", "beta_slow"}},
                                 scaling));
    RETURN_IF_ERROR(Copy<bool>({{"rope.scaling.yarn_truncate", "truncate"}}, scaling));
    return scaling;
  }

  // The converter writes one key for "attention_factor", which is YaRN's whole mscale, and for
  // "attn_factor", which multiplies the default mscale. YaRN's mscale is at least 1, so a value
  // below 1 is a multiplier. So is a value beside "extrapolation_factor", which is from the same
  // dialect of settings as "attn_factor".
  absl::Status AddYarnAttentionFactor(Json& scaling) {
    constexpr std::string_view kKey = "rope.scaling.yarn_attn_factor";
    if (!Has(kKey)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const double value, Get<double>(kKey));
    const bool multiplies = value < 1 || Has("rope.scaling.yarn_ext_factor");
    scaling[multiplies ? "attn_factor" : "attention_factor"] = value;
    return absl::OkStatus();
  }

  // The pattern is a period, or says of each layer whether it has the window.
  absl::Status AddLayerTypes() {
    constexpr std::string_view kKey = "attention.sliding_window_pattern";
    ASSIGN_OR_RETURN(const int64_t layers, GetSize("block_count", kMaxLayers));
    std::vector<bool> sliding =
        gguf_.metadata.GetArray<bool>(FullKey(kKey)).value_or(std::vector<bool>());
    applied_.insert(FullKey(kKey));
    if (sliding.empty()) {
      ASSIGN_OR_RETURN(const int64_t period,
                       Get<int64_t>(kKey, architecture_.full_attention_period));
      for (int64_t i = 1; i <= layers; ++i) sliding.push_back(period <= 0 || i % period != 0);
    }
    if (std::ssize(sliding) != layers) {
      return Invalid("\"%s\" must have %d items, but has %d", FullKey(kKey), layers,
                     sliding.size());
    }
    const bool has_window = config_.contains("sliding_window");
    for (const bool slides : sliding) {
      config_["layer_types"].push_back(slides && has_window ? "sliding_attention"
                                                            : "full_attention");
    }
    return absl::OkStatus();
  }

  bool ChangesNothing(std::string_view key) const {
    if (std::ranges::find(kHarmlessKeys, key) != kHarmlessKeys.end()) return true;
    const absl::StatusOr<double> value = gguf_.metadata.Get<double>(FullKey(key));
    if (!value.ok()) return false;
    if (key == "rope.freq_base_swa") return *value == base_;
    return std::ranges::find(kNeutralValues, std::pair(key, *value)) != std::end(kNeutralValues);
  }

  absl::Status RefuseOtherKeys() const {
    for (const auto& [key, value] : gguf_.metadata.values()) {
      const bool is_unapplied = key.starts_with(prefix_) && !applied_.contains(key) &&
                                !ChangesNothing(key.substr(prefix_.size()));
      if (is_unapplied || key.starts_with(kRotationKeys)) {
        return absl::UnimplementedError(
            absl::StrFormat("the setting %s is not supported", Quoted(key)));
      }
    }
    return absl::OkStatus();
  }

  const Gguf& gguf_;
  const GgufArchitecture& architecture_;
  const std::string prefix_;
  std::set<std::string, std::less<>> applied_;
  Json config_;
  int64_t head_size_ = 0;
  double base_ = 0;
};

absl::StatusOr<Json> MakeConfig(const Gguf& gguf) {
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindGgufArchitecture(gguf.metadata));
  return ConfigMaker(gguf, *architecture).Make();
}

}  // namespace

absl::Status CheckGgufSettings(const GgufMetadata& metadata) {
  return MakeConfig({.metadata = metadata}).status();
}

absl::StatusOr<Json> ReadGgufConfig(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Gguf gguf, Gguf::Open(path));
  if (gguf.tensors.empty()) return Invalid("%s has no tensors", path.string());
  absl::StatusOr<Json> config = MakeConfig(gguf);
  RETURN_IF_ERROR(WithContext(config.status(), path.string()));
  return config;
}

}  // namespace bitsift::checkpoint
