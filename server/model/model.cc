#include "server/model/model.h"

#include "base/status.h"
#include "base/system/mapped_file.h"
#include "server/model/families/families.h"
#include "server/model/heads/head_copy.h"
#include "server/model/load/weight_source.h"
#include "server/model/run/runner.h"

namespace bitsift::model {
namespace {

absl::StatusOr<std::unique_ptr<ModelRunner>> LoadRunner(const ModelOrder& order,
                                                        const std::shared_ptr<Backend>& backend) {
  const FileChangeWatch watch;
  absl::StatusOr<LoadedModels> loaded = LoadAndPlan(order.path, order.options, *backend);
  // A file that changed is reported first, as it would be the cause of any other failure.
  RETURN_IF_ERROR(watch.Check());
  RETURN_IF_ERROR(loaded.status());
  return ModelRunner::Create(*std::move(loaded), backend, order.options);
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Model>>> LoadModels(std::span<const ModelOrder> orders,
                                                               std::unique_ptr<Backend> backend) {
  const std::shared_ptr<Backend> shared = std::move(backend);
  std::vector<std::unique_ptr<Model>> models;
  std::vector<CheckableModel*> to_check;
  for (const ModelOrder& order : orders) {
    ASSIGN_OR_RETURN(std::unique_ptr<ModelRunner> runner, LoadRunner(order, shared));
    if (order.options.self_check) {
      to_check.push_back(runner.get());
      if (ModelRunner* const drafter = runner->draft_runner()) to_check.push_back(drafter);
    }
    models.push_back(std::move(runner));
  }
  if (GpuBackend* const gpu = AsGpu(*shared)) RETURN_IF_ERROR(RunSelfCheck(to_check, *gpu));
  return models;
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& path,
                                                 std::unique_ptr<Backend> backend,
                                                 const ModelOptions& options) {
  const ModelOrder order = {path, options};
  ASSIGN_OR_RETURN(auto models, LoadModels({&order, 1}, std::move(backend)));
  return std::move(models.front());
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
                       .vocabulary = model.vocabulary,
                       .head_copy_bytes = HeadCopyBytes(source)};
  for (const TensorSpec& spec : source.tensors()) summary.tensors.push_back(source.Summarize(spec));
  return summary;
}

}  // namespace bitsift::model
