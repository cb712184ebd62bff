// Finds a draft model, and checks that it goes with its target.
#pragma once

#include <filesystem>
#include <optional>

#include "server/serving/models/loading.h"

namespace bitsift::serving {

// The draft model of `settings`, if they have one, downloaded if need be. It must give the tokens
// of the model at `target` the same ids.
absl::StatusOr<std::optional<std::filesystem::path>> FetchDraft(const LoadSettings& settings,
                                                                const std::filesystem::path& target,
                                                                const Progress& progress,
                                                                const hub::HubLog& log);

// A draft model is quantized as its target is, unless it is stored quantized.
model::WeightOptions DraftWeights(const std::filesystem::path& draft, model::WeightOptions target);

}  // namespace bitsift::serving
