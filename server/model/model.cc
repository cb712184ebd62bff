#include "server/model/model.h"

#include "base/status.h"
#include "base/system/mapped_file.h"
#include "server/checkpoint/importers/native.h"
#include "server/model/families/families.h"
#include "server/model/load/weight_source.h"
#include "server/model/run/runner.h"

namespace bitsift::model {

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& folder,
                                                 std::shared_ptr<Backend> backend,
                                                 const ModelOptions& options) {
  const FileChangeWatch watch;
  auto model = [&]() -> absl::StatusOr<std::unique_ptr<Model>> {
    ASSIGN_OR_RETURN(const WeightSource source, WeightSource::Open(folder, options.weights));
    if (!options.weights.random)
      RETURN_IF_ERROR(checkpoint::VerifyChecksums(folder, options.threads));
    return ModelRunner::Load(source, std::move(backend), options);
  }();
  // A file that changed is reported first, as it would be the cause of any other failure.
  RETURN_IF_ERROR(watch.Check());
  return model;
}

absl::Status CheckModelConfig(const std::filesystem::path& folder) {
  return ReadModelSpec(folder).status();
}

absl::StatusOr<ModelSummary> InspectModel(const std::filesystem::path& folder,
                                          const WeightOptions& options) {
  ASSIGN_OR_RETURN(const WeightSource source, WeightSource::Open(folder, options));
  const ModelSpec& model = source.model();
  ModelSummary summary{.architecture = std::string(model.architecture),
                       .layers = model.layer_count(),
                       .trained_context = model.context,
                       .vocabulary = model.vocabulary};
  for (const TensorSpec& spec : source.tensors()) summary.tensors.push_back(source.Summarize(spec));
  return summary;
}

}  // namespace bitsift::model
