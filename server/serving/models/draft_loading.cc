#include "server/serving/models/draft_loading.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/text/model_text.h"

namespace bitsift::serving {
namespace {

absl::StatusOr<std::vector<std::string>> ReadVocabulary(const std::filesystem::path& model) {
  ASSIGN_OR_RETURN(const text::TextDocuments documents, ReadTextDocuments(model));
  ASSIGN_OR_RETURN(const text::ModelText text, text::ModelText::Parse(documents));
  std::vector<int32_t> ids(text.tokenizer().size());
  std::iota(ids.begin(), ids.end(), 0);
  return text.tokenizer().TokenBytes(ids, /*spelled=*/{});
}

absl::Status CheckVocabularies(const std::filesystem::path& target,
                               const std::filesystem::path& draft) {
  ASSIGN_OR_RETURN(const std::vector<std::string> own, ReadVocabulary(target));
  ASSIGN_OR_RETURN(const std::vector<std::string> other, ReadVocabulary(draft));
  size_t different = own.size();
  for (size_t id = 0; id < std::min(own.size(), other.size()); ++id)
    different -= own[id] == other[id] ? 1 : 0;
  // Relatives often differ in a few added tokens, which can only cost a guess.
  if (different <= own.size() / 100) return absl::OkStatus();
  return Invalid("a draft model needs its target's tokenizer, but %d of the %d tokens differ",
                 different, own.size());
}

absl::StatusOr<std::filesystem::path> FetchAndCheck(LoadSettings settings,
                                                    const std::filesystem::path& target,
                                                    const Progress& progress,
                                                    const hub::HubLog& log) {
  // Random weights may go without a tokenizer.
  const bool has_text = !settings.weights.random;
  settings.model = settings.draft;
  settings.weights = {.random = settings.weights.random};
  ASSIGN_OR_RETURN(
      std::filesystem::path path,
      FetchModel(settings, has_text ? WantedFiles::kWeightsAndText : WantedFiles::kWeights,
                 progress, log));
  if (has_text) RETURN_IF_ERROR(CheckVocabularies(target, path));
  return path;
}

}  // namespace

absl::StatusOr<std::optional<std::filesystem::path>> FetchDraft(const LoadSettings& settings,
                                                                const std::filesystem::path& target,
                                                                const Progress& progress,
                                                                const hub::HubLog& log) {
  if (settings.draft.empty()) return std::nullopt;
  absl::StatusOr<std::filesystem::path> path = FetchAndCheck(settings, target, progress, log);
  RETURN_IF_ERROR(WithContext(path.status(), "--draft"));
  return *std::move(path);
}

model::WeightOptions DraftWeights(const std::filesystem::path& draft, model::WeightOptions target) {
  const absl::StatusOr<model::ModelSummary> stored = model::InspectModel(draft, {});
  if (stored.ok() && std::ranges::any_of(stored->tensors, &model::TensorSummary::imported))
    return {.vocabulary = target.vocabulary};
  return target;
}

}  // namespace bitsift::serving
