#include "server/quantize/quantizer.h"

#include <malloc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "kernels/host_backend.h"
#include "server/checkpoint/basis/basis.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/native.h"
#include "server/checkpoint/safetensors/writing.h"
#include "server/model/families/families.h"
#include "server/quantize/export/compressed_tensors.h"
#include "server/quantize/export/output_config.h"
#include "server/quantize/methods/layer_fitting.h"
#include "server/quantize/methods/rotation.h"
#include "server/quantize/pruning.h"
#include "server/quantize/run/layer_by_layer.h"

namespace bitsift::quantizer {
namespace {

absl::Status CheckSource(const model::WeightSource& source) {
  for (const model::TensorSpec& spec : source.tensors()) {
    if (!IsQuantized(source.FormatOf(spec).codec) && spec.role != model::TensorRole::kMixerMatrix)
      continue;
    return Invalid("the model is already quantized (%s is %s): start from the original", spec.name,
                   source.Summarize(spec).stored);
  }
  return absl::OkStatus();
}

absl::Status CheckWindows(const Job& job, const model::ModelSpec& spec) {
  int32_t most = job.held_out.empty() ? 0 : std::ranges::max(job.held_out);
  for (const auto& window : job.windows) most = std::max(most, std::ranges::max(window));
  if (most >= spec.vocabulary) {
    return Invalid("the tokenizer gives the id %d, but the model has only %d tokens", most,
                   spec.vocabulary);
  }
  // A per-layer table is never in floats, but writing it takes three copies of about eight bits.
  const int64_t tables =
      int64_t{spec.vocabulary} * ((spec.head.tied ? 2 : 3) * spec.hidden_size +
                                  spec.layer_count() * spec.embedding.per_layer_size);
  const int64_t bytes =
      int64_t{sizeof(float)} * (tables + eval::CountTokens(job.windows) *
                                             CalibrationFloats(spec, job.recipe.stages.distill));
  if (const int64_t free = HostMemory().free_bytes; bytes > free) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the activations and the embedding need %d MiB, and %d MiB are free: lower "
                        "--calibration-tokens",
                        bytes >> 20, free >> 20));
  }
  return absl::OkStatus();
}

// Warns of what rotation must leave as it is. If that is everything, the stage goes or is refused.
absl::Status CheckRotation(Job& job) {
  Stages& stages = job.recipe.stages;
  if (!stages.rotate) return absl::OkStatus();
  ASSIGN_OR_RETURN(const model::ModelSpec spec, model::ReadModelSpec(job.model));
  const auto attentions = model::BlocksOf<model::AttentionSpec>(spec);
  const int64_t turning = std::ranges::count_if(
      attentions,
      [](const model::AttentionSpec* attention) { return CanRotateValues(*attention); });
  if (!CanRotateResidual(spec) && turning == 0) {
    constexpr const char* kReason =
        "this model has norms after its blocks, and attention's values each have a gate or are the "
        "keys";
    if (!stages.optional)
      return absl::UnimplementedError(absl::StrFormat("--method: leave out rotate: %s", kReason));
    stages.rotate = false;
    job.warnings.push_back(absl::StrFormat("the stage rotate was left out: %s", kReason));
    return absl::OkStatus();
  }
  if (!CanRotateResidual(spec))
    job.warnings.emplace_back(
        "this model has norms after its blocks, so only attention's values were rotated");
  if (turning < std::ssize(attentions)) {
    job.warnings.push_back(
        absl::StrFormat("in %d of %d layers with attention, the values each have a gate or are the "
                        "keys, so they were not rotated",
                        std::ssize(attentions) - turning, attentions.size()));
  }
  return absl::OkStatus();
}

// With the text that it was given.
Json DescribeRecipe(const Job& job) {
  Json recipe = job.recipe.ToJson();
  Sha256 hash;
  for (const std::vector<int32_t>& window : job.windows) hash.Add(std::as_bytes(std::span(window)));
  recipe["calibration"] = job.windows.empty() ? Json()
                                              : Json{{"tokens", eval::CountTokens(job.windows)},
                                                     {"window", job.window},
                                                     {"sha256", std::move(hash).Finish()}};
  recipe["bitsift_version"] = BITSIFT_VERSION;
  return recipe;
}

// The fingerprint reads every weight, so one that is not finite is found before any work.
absl::StatusOr<std::string> Fingerprint(const model::WeightSource& source, const Json& settings,
                                        ThreadPool& pool) {
  Sha256 hash;
  const std::string text = settings.dump();
  hash.Add(std::as_bytes(std::span(text)));
  for (const model::TensorSpec& spec : source.tensors()) {
    if (spec.role == model::TensorRole::kVector) {
      ASSIGN_OR_RETURN(const std::vector<float> values, source.ReadVectors({&spec, 1}, pool));
      hash.Add(std::as_bytes(std::span(values)));
    } else {
      ASSIGN_OR_RETURN(const auto tensor, source.Read(std::array{model::TensorPart{spec}}, pool));
      for (int64_t row = 0; row < spec.rows; ++row) hash.Add(tensor[0].codes(row));
    }
    source.Release(spec);
  }
  return std::move(hash).Finish();
}

// Without what changes no result: which of several GPUs it is, and the number of threads.
std::string DeviceKind(const DeviceInfo& device) {
  std::vector<std::string> traits = absl::StrSplit(device.description, ", ");
  std::erase_if(traits, [](const std::string& trait) {
    return trait.ends_with(" thread") || trait.ends_with(" threads");
  });
  return absl::StrFormat("%s (%s)", device.name.substr(0, device.name.find(':')),
                         absl::StrJoin(traits, ", "));
}

absl::Status WriteJson(const std::filesystem::path& path, const Json& json) {
  return checkpoint::WriteWhole(path, json.dump(2) + "\n");
}

// All but the shards and the report.
absl::Status WriteDocuments(const Job& job, const Json& config, const Catalog& catalog,
                            const std::filesystem::path& folder) {
  for (const auto& [name, contents] : job.documents.files) {
    if (name == checkpoint::kConfigFile) continue;
    std::error_code ignored;
    create_directories((folder / name).parent_path(), ignored);
    RETURN_IF_ERROR(checkpoint::WriteWhole(folder / name, contents));
  }
  RETURN_IF_ERROR(WriteJson(folder / checkpoint::kShardIndexFile, ShardIndexOf(catalog)));
  return WriteJson(folder / checkpoint::kConfigFile, config);
}

absl::StatusOr<RunState> StartOrResume(const Job& job, Planner planner, Workbench& bench,
                                       const WorkFolder& work) {
  ASSIGN_OR_RETURN(std::optional<RunState> saved, work.Resume());
  if (saved) {
    job.note(absl::StrFormat("resuming after %d of %d layers", saved->finished_layers,
                             saved->plan.layers.size()));
    return *std::move(saved);
  }
  RunState state{.warnings = job.warnings};
  ASSIGN_OR_RETURN(state.plan,
                   std::move(planner).Finish(job.windows, bench, job.progress, state.warnings));
  RETURN_IF_ERROR(work.Save(state));
  return state;
}

// Fills the work folder with a model that loads.
absl::StatusOr<Report> MakeModel(const Job& job, const Json& recipe,
                                 std::optional<WorkFolder>& work) {
  ASSIGN_OR_RETURN(const model::WeightSource source, model::WeightSource::Open(job.model, {}));
  ASSIGN_OR_RETURN(const Json original, checkpoint::ReadCheckpointConfig(job.model));
  RETURN_IF_ERROR(CheckSource(source));
  RETURN_IF_ERROR(checkpoint::VerifyChecksums(job.model, job.threads));
  RETURN_IF_ERROR(CheckWindows(job, source.model()));
  ASSIGN_OR_RETURN(const checkpoint::ModelBasis source_basis, checkpoint::ReadBasis(job.model));
  ASSIGN_OR_RETURN(const bool changes_basis, checkpoint::ChangesBasis(recipe));
  // A record starts from the original model, so none can follow a change that has no record.
  const checkpoint::BasisKind basis =
      source_basis.kind == checkpoint::BasisKind::kOriginal && changes_basis
          ? checkpoint::BasisKind::kRecorded
          : source_basis.kind;
  ThreadPool pool(job.threads);
  const HostModel model(source, job.recipe, pool);
  ASSIGN_OR_RETURN(Planner planner, Planner::Create(model, original, job.recipe));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, job.open_device());
  const std::string device = DeviceKind(backend->device());
  ASSIGN_OR_RETURN(std::optional<PerLayerEmbedding> per_layer, model.ViewPerLayerEmbedding());
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Workbench> bench,
      Workbench::Create(std::move(backend), model.spec(), job.window, pool, std::move(per_layer)));
  ASSIGN_OR_RETURN(
      const std::string fingerprint,
      Fingerprint(source, Json::array({original, recipe, checkpoint::BasisKindName(basis)}), pool));
  ASSIGN_OR_RETURN(WorkFolder opened, WorkFolder::Open(job.output, {fingerprint, device}));
  work.emplace(std::move(opened));

  ASSIGN_OR_RETURN(RunState state, StartOrResume(job, std::move(planner), *bench, *work));
  ASSIGN_OR_RETURN(const model::ModelSpec result,
                   OutputSpec(original, model.spec(), job.recipe.pruned_share, state.plan.layers));
  RETURN_IF_ERROR(QuantizeLayerByLayer(
      {model, result, job.recipe, job.windows, *bench, *work, job.progress,
       basis == checkpoint::BasisKind::kRecorded ? &source_basis.tensors : nullptr},
      state));
  RETURN_IF_ERROR(work->CheckShards(state.catalog));
  ASSIGN_OR_RETURN(auto tokenizer_checksums, checkpoint::TokenizerChecksums(job.documents.files));
  state.catalog.checksums.merge(tokenizer_checksums);
  Json config =
      ShrinkConfig(original, PrunedSpec(model.spec(), job.recipe.pruned_share), state.plan.layers);
  const Json settings = job.recipe.container == Container::kNative
                            ? NativeSettings(state.catalog, recipe, model.spec().head.mixer)
                            : CompressedSettings(state.catalog);
  if (!settings.is_null()) config["quantization_config"] = settings;
  if (basis != checkpoint::BasisKind::kOriginal)
    config[checkpoint::kBasisKey] = checkpoint::BasisSettings(state.catalog.basis_checksums);
  if (basis == checkpoint::BasisKind::kUnrecorded) {
    state.warnings.emplace_back(
        "this model's basis was changed earlier with no record, so the result has none: start from "
        "the original to get one");
  }
  if (source.stores_mtp_head()) {
    state.warnings.emplace_back(
        "the MTP head was left out: to speculate with it, serve the original with --quantize");
  }
  RETURN_IF_ERROR(WriteDocuments(job, config, state.catalog, work->model()));

  Report report{.architecture = std::string(source.model().architecture),
                .layers = state.plan.layers,
                .original_layers = source.model().layer_count(),
                .bytes = state.catalog.bytes,
                .calibration_tokens = eval::CountTokens(job.windows),
                .matrices = std::move(state.matrices),
                .warnings = std::move(state.warnings)};
  for (const model::TensorSpec& spec : source.tensors())
    report.original_bytes += source.Summarize(spec).bytes;
  return report;
}

// Loads both from their files, as `eval --baseline` would.
absl::StatusOr<eval::Evaluation> Compare(const Job& job, const std::filesystem::path& quantized) {
  const int context = static_cast<int>(std::min<int64_t>(job.window, std::ssize(job.held_out)));
  const model::ModelOptions options = {
      .threads = job.threads, .context = context, .max_batch = 1, .progress = job.progress};
  const std::vector<model::ModelOrder> orders = {{quantized, options}, {job.model, options}};
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, job.open_device());
  ASSIGN_OR_RETURN(const auto models, model::LoadModels(orders, std::move(backend)));
  return eval::Evaluate(*models[0], models[1].get(), job.held_out,
                        {.context = context, .progress = job.progress});
}

}  // namespace

absl::StatusOr<Outcome> QuantizeModel(const Job& asked) {
  RETURN_IF_ERROR(WorkFolder::CheckVacant(asked.output));
  Job job = asked;
  RETURN_IF_ERROR(CheckRotation(job));
  const Json recipe = DescribeRecipe(job);
  const FileChangeWatch watch;
  std::optional<WorkFolder> work;
  absl::StatusOr<Report> report = MakeModel(job, recipe, work);
  RETURN_IF_ERROR(watch.Check());
  RETURN_IF_ERROR(report.status());
  RETURN_IF_ERROR(model::InspectModel(work->model(), {}).status());

  malloc_trim(0);  // The activations were freed in pieces that the allocator would keep.
  if (job.held_out.size() >= 2) {
    const absl::StatusOr<eval::Evaluation> scores = Compare(job, work->model());
    if (absl::IsDataLoss(scores.status())) return scores.status();
    // A machine that can quantize a model need not have room to run the original.
    if (scores.ok()) {
      report->evaluation = *scores;
    } else {
      report->warnings.push_back("the model was not scored: " +
                                 std::string(scores.status().message()));
    }
  }
  const Json json = ReportAsJson(*report, recipe);
  RETURN_IF_ERROR(WriteJson(work->model() / "report.json", json));
  RETURN_IF_ERROR(
      checkpoint::WriteWhole(work->model() / "report.html", ReportAsPage(*report, recipe)));
  RETURN_IF_ERROR(work->Commit());
  return Outcome{*std::move(report), json.dump()};
}

}  // namespace bitsift::quantizer
