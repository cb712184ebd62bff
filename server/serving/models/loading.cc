#include "server/serving/models/loading.h"

#include <malloc.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status.h"
#include "kernels/gpu_backend.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/checkpoint/importers/native.h"
#include "server/hub/settings.h"
#include "server/model/load/cached_loading.h"
#include "server/serving/models/draft_loading.h"
#include "server/serving/models/model_order.h"
#include "server/text/common/tokenizer_config.h"
#include "server/text/model_text.h"
#include "server/weight_cache/weight_cache.h"

namespace bitsift::serving {
namespace {

// Also sets `chat_fault`, if the model has a chat template that cannot be used.
absl::Status ExamineText(const std::filesystem::path& path,
                         const std::optional<std::string>& chat_template,
                         absl::Status& chat_fault) {
  ASSIGN_OR_RETURN(text::TextDocuments documents, ReadTextDocuments(path));
  if (chat_template) documents.SetChatTemplate(*chat_template);
  ASSIGN_OR_RETURN(const text::ModelText text, text::ModelText::Parse(documents));
  if (text.chat_status().ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const text::TokenizerConfig config, text::ReadTokenizerConfig(documents));
  if (!config.chat_templates.empty()) chat_fault = text.chat_status();
  return absl::OkStatus();
}

void TellNotes(const model::Model& model, const LoadSettings& settings, const NoteTaker& note) {
  for (const std::string& remark : model.info().notes) note(remark);
  const bool all_in_bytes = HasByteKernels(model.limits().codec) && model.info().experts == 0;
  if (settings.gpu.activations != GemmType::k16Bit && !all_in_bytes)
    note("--activations applies only to int4, int8 and fp8 weights, and not to experts");
}

weight_cache::Options WeightCacheOptions(const LoadSettings& settings) {
  return {.folder = WeightCacheFolder(), .max_bytes = settings.weight_cache_mb << 20};
}

absl::Status KeepingStatus(const weight_cache::Outcome& outcome) {
  if (outcome.quantized_bytes == 0) return absl::OkStatus();
  return WithContext(outcome.keeping,
                     "the quantized weights are not kept in " + WeightCacheFolder().string());
}

void TellOutcome(const weight_cache::Outcome& outcome, const NoteTaker& note) {
  const std::string folder = WeightCacheFolder();
  if (!outcome.reading.ok()) {
    note(
        absl::StrFormat("an entry in %s could not be used: %s", folder, outcome.reading.message()));
  }
  if (const absl::Status keeping = KeepingStatus(outcome); !keeping.ok()) {
    note(std::string(keeping.message()));
  } else if (outcome.quantized_bytes > 0) {
    note(absl::StrFormat("the quantized weights are kept for the next start in %s", folder));
  } else if (outcome.read_bytes > 0) {
    note(absl::StrFormat("the quantized weights were found in %s", folder));
  }
}

}  // namespace

int ThreadCount(const LoadSettings& settings) {
  return settings.threads > 0 ? settings.threads : DefaultThreadCount();
}

engine::SpeculationOptions SpeculationOf(const LoadSettings& settings) {
  return {.ngrams = settings.speculation != model::Speculation::kMtp,
          .draft_tokens = settings.draft_tokens};
}

absl::StatusOr<OpenedDevice> OpenDevice(const LoadSettings& settings) {
  GpuOptions options = settings.gpu;
  options.plan_folder = hub::UserCacheFolder() / "bitsift/gpu-plans";
  ASSIGN_OR_RETURN(OpenedDevice device,
                   OpenDevice(settings.device, ThreadCount(settings), options));
  if (GpuBackend* gpu = AsGpu(*device.backend))
    gpu->SetChecks({.packing = true, .operations = true, .serial = true});
  return device;
}

absl::StatusOr<std::filesystem::path> FetchModel(const LoadSettings& settings, WantedFiles files,
                                                 const Progress& progress, const hub::HubLog& log,
                                                 const std::optional<std::string>& chat_template) {
  const auto examine = [&](const std::filesystem::path& model, const hub::ResolveOptions& wanted) {
    hub::ModelFaults faults;
    if (wanted.weights) {
      faults.loading = model::InspectModel(model, settings.weights.random ? model::WeightOptions()
                                                                          : settings.weights)
                           .status();
    }
    if (wanted.text && faults.loading.ok()) {
      faults.loading = ExamineText(model, chat_template, faults.chat);
    }
    return faults;
  };
  absl::StatusOr<std::filesystem::path> path =
      hub::ResolveModel(settings.model, {.text = files == WantedFiles::kWeightsAndText,
                                         .weights = !settings.weights.random,
                                         .check = model::CheckModelConfig,
                                         .examine = examine,
                                         .progress = progress,
                                         .log = log});
  if (!path.ok()) return hub::WithGgufChoices(path.status(), settings.model);
  return path;
}

LoadSettings WithoutPadding(LoadSettings settings, const std::optional<text::ModelText>& text) {
  if (settings.weights.random || !text) return settings;
  settings.weights.vocabulary = text->tokenizer().size();
  for (const int32_t id : text->defaults().eos_ids) {
    if (id < INT32_MAX) settings.weights.vocabulary = std::max(settings.weights.vocabulary, id + 1);
  }
  return settings;
}

absl::StatusOr<text::TextDocuments> ReadTextDocuments(const std::filesystem::path& path) {
  if (!checkpoint::IsGgufPath(path)) {
    ASSIGN_OR_RETURN(text::TextDocuments documents, text::TextDocuments::Read(path));
    RETURN_IF_ERROR(checkpoint::VerifyTokenizer(path, documents.files));
    return documents;
  }
  text::TextDocuments documents = {.origin = path};
  ASSIGN_OR_RETURN(documents.files, checkpoint::ReadGgufTextFiles(path));
  return documents;
}

std::filesystem::path WeightCacheFolder() { return hub::UserCacheFolder() / "bitsift/weights"; }

absl::Status FillWeightCache(const LoadSettings& settings, const std::filesystem::path& path,
                             const Progress& progress, const NoteTaker& note) {
  ASSIGN_OR_RETURN(const text::TextDocuments documents, ReadTextDocuments(path));
  ASSIGN_OR_RETURN(text::ModelText text, text::ModelText::Parse(documents));
  weight_cache::WeightCache cache(WeightCacheOptions(settings));
  model::WeightOptions weights = WithoutPadding(settings, std::move(text)).weights;
  weights.cache = &cache;
  RETURN_IF_ERROR(model::QuantizeAhead(path, weights, ThreadCount(settings), progress));
  ASSIGN_OR_RETURN(const std::vector<weight_cache::Outcome> outcomes, cache.Commit());
  for (const weight_cache::Outcome& outcome : outcomes) {
    RETURN_IF_ERROR(KeepingStatus(outcome));
    TellOutcome(outcome, note);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::unique_ptr<model::Model>>> LoadModels(
    std::span<const FetchedModel> fetched, std::unique_ptr<Backend> backend,
    const NoteTaker& note) {
  std::vector<model::ModelOrder> orders;
  std::ranges::transform(fetched, std::back_inserter(orders), ToModelOrder);
  const weight_cache::Options cache_options = WeightCacheOptions(fetched.front().settings);
  weight_cache::WeightCache cache(cache_options);
  for (model::ModelOrder& order : orders) {
    order.options.weights.cache = cache_options.max_bytes > 0 ? &cache : nullptr;
    if (order.options.draft) order.options.draft->weights.cache = order.options.weights.cache;
  }
  auto models = model::LoadModels(orders, std::move(backend));
  // Parsing and converting have freed much, in pieces that the allocator would otherwise keep.
  malloc_trim(0);
  RETURN_IF_ERROR(models.status());
  ASSIGN_OR_RETURN(const std::vector<weight_cache::Outcome> outcomes, cache.Commit());
  for (const weight_cache::Outcome& outcome : outcomes) TellOutcome(outcome, note);
  for (size_t i = 0; i < fetched.size(); ++i) TellNotes(*(*models)[i], fetched[i].settings, note);
  return models;
}

absl::StatusOr<std::unique_ptr<model::Model>> LoadModel(const FetchedModel& fetched,
                                                        std::unique_ptr<Backend> backend,
                                                        const NoteTaker& note) {
  ASSIGN_OR_RETURN(auto models, LoadModels({&fetched, 1}, std::move(backend), note));
  return std::move(models.front());
}

}  // namespace bitsift::serving
