// From config.json to a ModelSpec. Each lineage of families has one file in this folder.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/model/spec/model_spec.h"

namespace bitsift::model {

struct Family {
  std::string_view model_type;
  // A setting that would change the mathematics, and that the family does not follow, is
  // UNIMPLEMENTED.
  absl::StatusOr<ModelSpec> (*read)(const Json& config);
};

std::vector<Family> DeepSeekFamilies();
std::vector<Family> GemmaFamilies();
std::vector<Family> Gemma4Families();
std::vector<Family> GptFamilies();
std::vector<Family> GptOssFamilies();
std::vector<Family> GraniteFamilies();
std::vector<Family> LfmFamilies();
std::vector<Family> LlamaFamilies();
std::vector<Family> MuseFamilies();
std::vector<Family> NemotronFamilies();
std::vector<Family> OlmoFamilies();
std::vector<Family> QwenFamilies();

inline constexpr auto kLineages = {
    LlamaFamilies,    GemmaFamilies, Gemma4Families,  QwenFamilies,     GptFamilies, GptOssFamilies,
    DeepSeekFamilies, OlmoFamilies,  GraniteFamilies, NemotronFamilies, LfmFamilies, MuseFamilies};

// From the contents of a config.json.
absl::StatusOr<ModelSpec> ParseModelSpec(const Json& config);

// From a folder's config.json, or from the metadata of a GGUF file.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& path);

}  // namespace bitsift::model
