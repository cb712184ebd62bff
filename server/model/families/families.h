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

std::vector<Family> GemmaFamilies();
std::vector<Family> GptFamilies();
std::vector<Family> GraniteFamilies();
std::vector<Family> LlamaFamilies();
std::vector<Family> OlmoFamilies();
std::vector<Family> QwenFamilies();

inline constexpr auto kLineages = {LlamaFamilies, GemmaFamilies, QwenFamilies,
                                   GptFamilies,   OlmoFamilies,  GraniteFamilies};

// From a folder's config.json, or from the metadata of a GGUF file.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& path);

}  // namespace bitsift::model
