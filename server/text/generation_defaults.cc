#include "server/text/generation_defaults.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>

#include "base/json.h"
#include "base/status.h"
#include "server/text/reply/text_stream.h"

namespace bitsift::text {
namespace {

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();

absl::StatusOr<std::optional<double>> ReadSetting(const Json& config,
                                                  const sampling::SettingInfo& setting) {
  const char* key = setting.name;
  if (FindMember(config, key) == nullptr) return std::nullopt;
  double value = 0;
  if (setting.is_integer()) {
    ASSIGN_OR_RETURN(const int64_t count, GetMember<int64_t>(config, key));
    // Files written for vLLM turn a count off with -1.
    if (count < -1) return Invalid("\"%s\" must be -1 or more, got %d", key, count);
    value = count == -1 ? setting.Get({}) : static_cast<double>(count);
  } else {
    ASSIGN_OR_RETURN(value, GetMember<double>(config, key));
  }
  if (value < setting.least) {
    return Invalid("\"%s\" must be at least %g, got %g", key, setting.least, value);
  }
  if (value > setting.most) {
    return Invalid("\"%s\" must be at most %g, got %g", key, setting.most, value);
  }
  return setting.is_integer() ? value : static_cast<float>(value);
}

absl::StatusOr<std::vector<int32_t>> ReadEosIds(const Json& config) {
  std::vector<int32_t> ids;
  const Json* eos = FindMember(config, "eos_token_id");
  if (eos == nullptr) return ids;
  for (const Json& id :
       eos->is_array() ? std::span(eos->get_ref<const Json::array_t&>()) : std::span(eos, 1)) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > kMaxInt32) {
      return Invalid("\"eos_token_id\" must be a token id or a list of them, got %.60s",
                     eos->dump());
    }
    ids.push_back(id.get<int32_t>());
  }
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

std::vector<std::string> IgnoredKeys(const Json& config) {
  // With the value that turns each off. Lists are off when they are empty, and flags when false.
  constexpr int kNone = -1;
  constexpr std::pair<const char*, int> kUnfollowed[] = {
      {"bad_words_ids", 0},
      {"begin_suppress_tokens", 0},
      {"dola_layers", 0},
      {"encoder_no_repeat_ngram_size", 0},
      {"encoder_repetition_penalty", 1},
      {"epsilon_cutoff", 0},
      {"eta_cutoff", 0},
      {"exponential_decay_length_penalty", 0},
      {"force_words_ids", 0},
      {"forced_bos_token_id", kNone},
      {"forced_eos_token_id", kNone},
      {"guidance_scale", 1},
      {"max_length", 20},  // what transformers saves when none was chosen
      {"max_time", kNone},
      {"min_length", 0},
      {"min_new_tokens", 0},
      {"no_repeat_ngram_size", 0},
      {"num_beams", 1},
      {"num_return_sequences", 1},
      {"penalty_alpha", 0},
      {"sequence_bias", 0},
      {"suppress_tokens", 0},
      {"token_healing", 0},
      {"top_h", kNone},
      {"typical_p", 1},
      {"watermarking_config", 0}};
  std::vector<std::string> keys;
  for (const auto& [key, off] : kUnfollowed) {
    const Json* value = FindMember(config, key);
    if (value != nullptr && !value->empty() && *value != off && *value != false) {
      keys.emplace_back(key);
    }
  }
  return keys;
}

// A value that no request could have leaves the model usable, and is reported as not followed.
void ReadEndings(const Json& config, GenerationDefaults& defaults) {
  if (const Json* most = FindMember(config, "max_new_tokens")) {
    if (most->is_number_integer() && *most >= 1 && *most <= kMaxInt32) {
      defaults.max_tokens = most->get<int32_t>();
    } else {
      defaults.ignored.emplace_back("max_new_tokens");
    }
  }
  const Json* strings = FindMember(config, "stop_strings");
  if (strings == nullptr) return;
  size_t bytes = 0;
  for (const Json& one : *strings) {
    std::string text = one.is_string() ? one.get<std::string>() : "";
    bytes += text.size();
    if (strings->is_object() || text.empty() || bytes > TextStream::kMaxStopBytes) {
      defaults.stop.clear();
      defaults.ignored.emplace_back("stop_strings");
      return;
    }
    defaults.stop.push_back(std::move(text));
  }
}

absl::StatusOr<GenerationDefaults> ReadDefaults(const Json& config) {
  GenerationDefaults defaults;
  ASSIGN_OR_RETURN(defaults.eos_ids, ReadEosIds(config));
  defaults.ignored = IgnoredKeys(config);
  ReadEndings(config, defaults);
  ASSIGN_OR_RETURN(defaults.sample, GetMember<bool>(config, "do_sample", false));
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    ASSIGN_OR_RETURN(defaults.settings[setting], ReadSetting(config, setting));
  }
  return defaults;
}

}  // namespace

absl::StatusOr<GenerationDefaults> ReadGenerationDefaults(const TextDocuments& documents) {
  std::optional<GenerationDefaults> defaults;
  for (const char* name : {"generation_config.json", "config.json"}) {
    const absl::StatusOr<Json> config = documents.ParseJson(name);
    if (absl::IsNotFound(config.status())) continue;
    RETURN_IF_ERROR(config.status());
    const absl::StatusOr<GenerationDefaults> settings = ReadDefaults(*config);
    RETURN_IF_ERROR(WithContext(settings.status(), documents.Describe(name)));
    if (!defaults) defaults = *settings;
    defaults->eos_ids = settings->eos_ids;
    if (!defaults->eos_ids.empty()) break;
  }
  return defaults.value_or(GenerationDefaults{});
}

}  // namespace bitsift::text
