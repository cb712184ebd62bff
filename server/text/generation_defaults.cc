#include "server/text/generation_defaults.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>

#include "base/json.h"
#include "base/status.h"

namespace bitsift {
namespace {

constexpr double kNoLimit = std::numeric_limits<float>::max();
constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();

absl::StatusOr<std::optional<float>> ReadNumber(const Json& config, const char* key, double least,
                                                double most) {
  if (FindMember(config, key) == nullptr) return std::nullopt;
  ASSIGN_OR_RETURN(const double value, GetMember<double>(config, key));
  if (value < least) return Invalid("\"%s\" must be at least %g, got %g", key, least, value);
  if (value > most) return Invalid("\"%s\" must be at most %g, got %g", key, most, value);
  return static_cast<float>(value);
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
  // With the value that turns each off. Lists are off when they are empty.
  constexpr std::pair<const char*, int> kUnfollowed[] = {{"bad_words_ids", 0},
                                                         {"begin_suppress_tokens", 0},
                                                         {"epsilon_cutoff", 0},
                                                         {"eta_cutoff", 0},
                                                         {"min_length", 0},
                                                         {"min_new_tokens", 0},
                                                         {"no_repeat_ngram_size", 0},
                                                         {"num_beams", 1},
                                                         {"sequence_bias", 0},
                                                         {"suppress_tokens", 0},
                                                         {"typical_p", 1}};
  std::vector<std::string> keys;
  for (const auto& [key, off] : kUnfollowed) {
    const Json* value = FindMember(config, key);
    if (value != nullptr && !value->empty() && *value != off) keys.emplace_back(key);
  }
  return keys;
}

absl::StatusOr<GenerationDefaults> ReadSettings(const Json& config) {
  GenerationDefaults defaults;
  ASSIGN_OR_RETURN(defaults.eos_ids, ReadEosIds(config));
  defaults.ignored = IgnoredKeys(config);
  ASSIGN_OR_RETURN(defaults.sample, GetMember<bool>(config, "do_sample", false));
  // The ranges are those of a request.
  ASSIGN_OR_RETURN(defaults.repetition_penalty,
                   ReadNumber(config, "repetition_penalty", 0.01, 100));
  ASSIGN_OR_RETURN(defaults.temperature, ReadNumber(config, "temperature", 0, kNoLimit));
  ASSIGN_OR_RETURN(defaults.top_p, ReadNumber(config, "top_p", 0, 1));
  ASSIGN_OR_RETURN(defaults.min_p, ReadNumber(config, "min_p", 0, 1));
  if (FindMember(config, "top_k") != nullptr) {
    ASSIGN_OR_RETURN(const int64_t top_k, GetMember<int64_t>(config, "top_k"));
    // Files written for vLLM say -1 for no limit.
    if (top_k < -1) return Invalid("\"top_k\" must be -1 or more, got %d", top_k);
    defaults.top_k = std::clamp<int64_t>(top_k, 0, kMaxInt32);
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
    const absl::StatusOr<GenerationDefaults> settings = ReadSettings(*config);
    RETURN_IF_ERROR(WithContext(settings.status(), documents.Describe(name)));
    if (!defaults) defaults = *settings;
    defaults->eos_ids = settings->eos_ids;
    if (!defaults->eos_ids.empty()) break;
  }
  return defaults.value_or(GenerationDefaults{});
}

}  // namespace bitsift
