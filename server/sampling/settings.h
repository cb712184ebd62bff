// The one table of sampling settings. The JSON APIs, gRPC, a model's generation defaults, the
// command line and the range checks all loop over it.
//
// A new setting is a member of SamplingSettings, a row here, a field of the same name in
// GenerateRequest and in the Python client's Settings, and the code that applies it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/status/status.h"
#include "kernels/sampling.h"

namespace bitsift::sampling {

// The most that a penalty or a logit bias may add to a logit, or scale it by.
inline constexpr float kMaxPenalty = 100;

struct SettingInfo {
  // What a setting does once it is on, that is, differs from its default in SamplingSettings.
  enum class Effect {
    // It may lift any token, so it needs every logit, and rules out the selective head.
    kChangesLogits,
    // As kChangesLogits, by the tokens so far. A penalty window of 0 turns it off.
    kPenalizes,
    // It keeps the order of the tokens, and needs no logit beyond the top_k best. Giving it asks
    // for sampling, since it would do nothing to a greedy reply.
    kShapesDraw,
  };

  static constexpr float kUnbounded = std::numeric_limits<float>::max();

  bool is_integer() const { return std::holds_alternative<int32_t SamplingSettings::*>(member); }
  double Get(const SamplingSettings& settings) const;
  // `value` must have passed Check. An integer saturates.
  void Set(SamplingSettings& settings, double value) const;
  // INVALID_ARGUMENT, naming the setting, for a value that is out of range or NaN.
  absl::Status Check(double value) const;

  // In JSON, in protobuf and in generation_config.json; with hyphens, on the command line.
  const char* name;
  std::variant<float SamplingSettings::*, int32_t SamplingSettings::*> member;
  float least;
  float most;
  const char* help;
  Effect effect = Effect::kChangesLogits;
  const char* gguf_name = nullptr;  // after "general.sampling."
  const char* json_alias = nullptr;
};

inline constexpr SettingInfo kSettings[] = {
    {.name = "temperature",
     .member = &SamplingSettings::temperature,
     .least = 0,
     .most = SettingInfo::kUnbounded,
     .help = "0 takes the likeliest token",
     .effect = SettingInfo::Effect::kShapesDraw,
     .gguf_name = "temp"},
    {.name = "top_k",
     .member = &SamplingSettings::top_k,
     .least = 0,
     .most = SettingInfo::kUnbounded,
     .help = "Keep this many tokens; 0 keeps all",
     .effect = SettingInfo::Effect::kShapesDraw,
     .gguf_name = "top_k"},
    {.name = "top_p",
     .member = &SamplingSettings::top_p,
     .least = 0,
     .most = 1,
     .help = "Keep this much of the probability",
     .effect = SettingInfo::Effect::kShapesDraw,
     .gguf_name = "top_p"},
    {.name = "min_p",
     .member = &SamplingSettings::min_p,
     .least = 0,
     .most = 1,
     .help = "Drop tokens below this share of the best",
     .effect = SettingInfo::Effect::kShapesDraw,
     .gguf_name = "min_p"},
    {.name = "repetition_penalty",
     .member = &SamplingSettings::repetition_penalty,
     .least = 1 / kMaxPenalty,
     .most = kMaxPenalty,
     .help = "Scales down tokens already seen; 1 is off",
     .effect = SettingInfo::Effect::kPenalizes,
     .gguf_name = "penalty_repeat",
     .json_alias = "repeat_penalty"},
    {.name = "presence_penalty",
     .member = &SamplingSettings::presence_penalty,
     .least = -kMaxPenalty,
     .most = kMaxPenalty,
     .help = "Taken once from tokens in the reply",
     .effect = SettingInfo::Effect::kPenalizes},
    {.name = "frequency_penalty",
     .member = &SamplingSettings::frequency_penalty,
     .least = -kMaxPenalty,
     .most = kMaxPenalty,
     .help = "Taken for each time a token is in the reply",
     .effect = SettingInfo::Effect::kPenalizes},
};

// A name that is not in the table does not compile.
consteval const SettingInfo& SettingNamed(std::string_view name) {
  size_t row = 0;
  while (kSettings[row].name != name) ++row;
  return kSettings[row];
}

// Whether a setting is on that could lift a token which the selective head has ruled out.
bool NeedsAllLogits(const SamplingSettings& settings);

// The settings that a request or a model's files give, unchecked. The others are empty.
class SettingValues {
 public:
  // A row of kSettings (not a copy of one), or its name.
  struct Key {
    // NOLINTBEGIN(google-explicit-constructor)
    constexpr Key(const SettingInfo& setting) : row(&setting - kSettings) {}
    consteval Key(const char* name) : Key(SettingNamed(name)) {}
    // NOLINTEND(google-explicit-constructor)

    ptrdiff_t row;
  };

  struct Entry {
    Key key;
    double value;
  };

  SettingValues() = default;
  SettingValues(std::initializer_list<Entry> entries) {
    for (const Entry& entry : entries) (*this)[entry.key] = entry.value;
  }

  std::optional<double>& operator[](Key key) { return values_[key.row]; }
  const std::optional<double>& operator[](Key key) const { return values_[key.row]; }

  // Whether any of them is one that only a sampled reply would show.
  bool AsksToSample() const;

 private:
  std::array<std::optional<double>, std::size(kSettings)> values_;
};

}  // namespace bitsift::sampling
