#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/status.h"
#include "server/checkpoint/basis/basis.h"
#include "server/checkpoint/common/model_files.h"
#include "server/cli/commands.h"
#include "server/cli/inspect/fit_report.h"
#include "server/cli/inspect/tensor_table.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/hub/gguf_headers.h"
#include "server/hub/listed_weights.h"
#include "server/serving/models/model_order.h"

namespace bitsift::cli {
namespace {

struct Inspection {
  const model::ModelSpec& spec() const { return outline.model.spec; }
  const model::ModelInfo& weights() const { return outline.model.info; }

  model::ModelOutline outline;  // with any rows that pad the vocabulary
  std::optional<checkpoint::BasisKind> basis;
  DeviceInfo device;
  model::FitQuestion question;
  absl::StatusOr<model::Fit> fit;  // fails if `serve` would in any memory
};

int64_t HeadCopyBytes(const InspectFlags& flags, const Inspection& found) {
  return flags.model.full_head ? 0 : found.outline.head_copy_bytes;
}

void PrintAsJson(const InspectFlags& flags, const Inspection& found) {
  const model::ModelInfo& weights = found.weights();
  OrderedJson report = {
      {"model", flags.model.model},
      {"architecture", weights.architecture},
      {"layers", found.spec().layer_count()},
      {"context_length", weights.trained_context},
      {"vocabulary_size", found.spec().vocabulary},
      {"parameters", weights.parameters},
      {"bytes", weights.weight_bytes},
      {"bits_per_weight", BitsPerWeight(weights.weight_bytes, weights.parameters)},
      {"head_copy_bytes", HeadCopyBytes(flags, found)},
      {"basis", found.basis ? OrderedJson(checkpoint::BasisKindName(*found.basis)) : OrderedJson()},
      {"estimated", found.outline.from_config}};
  report.update(FitAsJson(found.question, found.fit, found.device));
  OrderedJson& tensors = report["tensors"] = OrderedJson::array();
  for (const model::TensorSummary& tensor : found.outline.model.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"stored", tensor.stored},
                       {"format", tensor.format},
                       {"bytes", tensor.bytes},
                       {"bits_per_weight", BitsPerWeight(tensor.bytes, tensor.parameters)}});
  }
  PrintJson(report);
}

void PrintAsText(const InspectFlags& flags, const Inspection& found) {
  const model::ModelInfo& weights = found.weights();
  PrintRow(stdout, "Model",
           absl::StrFormat("%s (%s, %d layers, context %d, vocabulary %d)", flags.model.model,
                           weights.architecture, found.spec().layer_count(),
                           weights.trained_context, found.spec().vocabulary));
  PrintRow(
      stdout, "Weights",
      absl::StrFormat("%s for %d parameters, %.2f bits each%s", DescribeBytes(weights.weight_bytes),
                      weights.parameters, BitsPerWeight(weights.weight_bytes, weights.parameters),
                      found.outline.from_config ? ", by config.json alone" : ""));
  if (const int64_t bytes = HeadCopyBytes(flags, found); bytes > 0) {
    PrintRow(stdout, "Head",
             absl::StrFormat("%s more for a 4-bit copy, which --full-head leaves out",
                             DescribeBytes(bytes)));
  }
  if (const auto& head = found.outline.mtp_head; head && head->ok()) {
    PrintRow(stdout, "Drafts",
             absl::StrFormat("%s more for the MTP head, which --speculate ngram leaves out",
                             DescribeBytes((*head)->info.weight_bytes)));
  }
  if (found.basis) {
    const char* changed = found.basis == checkpoint::BasisKind::kOriginal ? "" : "changed, ";
    PrintRow(stdout, "Basis",
             absl::StrFormat("%s%s", changed, checkpoint::BasisKindName(*found.basis)));
  }
  PrintFit(found.question, found.fit, found.device);
  absl::PrintF("\n");
  PrintTensorTable(found.outline.model.tensors);
}

// Weights may be `missing` if they are yet to come. `serve` completes a download, but not a folder.
absl::Status CheckWeightsMayCome(const std::string& model, const absl::Status& missing) {
  if (!checkpoint::HasEntry(model)) return hub::CheckListedWeights(model);
  const auto is_shard = [](const std::string& name) { return name.ends_with(".safetensors"); };
  return std::ranges::any_of(checkpoint::ListFolder(model), is_shard) ? missing : absl::OkStatus();
}

// The model's folder, which may have only its config, or its GGUF file.
absl::StatusOr<hub::HeaderFiles> FetchWithoutWeights(const serving::LoadSettings& settings) {
  ASSIGN_OR_RETURN(const auto gguf, hub::FetchGgufHeaders(settings.model, PrintedHubLog()));
  if (gguf) return *gguf;
  ProgressDisplay display;
  const auto fetch = [&](const model::WeightOptions& weights) {
    return serving::FetchModel({.model = settings.model, .weights = weights},
                               serving::WantedFiles::kWeights, display.AsProgress(),
                               PrintedHubLog());
  };
  ASSIGN_OR_RETURN(std::filesystem::path path, fetch({.random = true}));
  const absl::Status stored = model::InspectModel(path, {}).status();
  if (absl::IsNotFound(stored) && !settings.weights.random)
    RETURN_IF_ERROR(CheckWeightsMayCome(settings.model, stored));
  // If the newest commit's weights are here and do not load, `serve` takes an older commit.
  if (absl::IsInvalidArgument(stored)) {
    ASSIGN_OR_RETURN(path, fetch(settings.weights));
  }
  return hub::HeaderFiles{path};
}

// Nothing if only the missing weights could tell.
absl::StatusOr<std::optional<checkpoint::BasisKind>> FindBasis(const model::ModelOrder& order) {
  if (order.options.weights.random) return checkpoint::BasisKind::kOriginal;
  const absl::StatusOr<checkpoint::ModelBasis> basis = checkpoint::ReadBasis(order.path);
  if (absl::IsNotFound(basis.status())) return std::nullopt;
  RETURN_IF_ERROR(basis.status());
  return basis->kind;
}

// `serve` leaves out the rows that pad the vocabulary, which only a tokenizer shows.
serving::FetchedModel AsServed(serving::FetchedModel model) {
  const absl::StatusOr<text::TextDocuments> documents = serving::ReadTextDocuments(model.path);
  if (!documents.ok()) return model;
  absl::StatusOr<text::ModelText> text = text::ModelText::Parse(*documents);
  if (text.ok()) model.settings = serving::WithoutPadding(model.settings, *std::move(text));
  return model;
}

model::ModelOptions PlanningOptions(const InspectFlags& flags) {
  model::ModelOptions options = {.context = flags.context,
                                 .kv_cache_bytes = int64_t{flags.kv_cache_mb} << 20,
                                 .memory_fraction = flags.memory_fraction};
  if (flags.max_batch > 0) options.max_batch = flags.max_batch;
  return options;
}

absl::StatusOr<Inspection> Inspect(const InspectFlags& flags) {
  ASSIGN_OR_RETURN(const OpenedDevice device, serving::OpenDevice(flags.model));
  const Backend& backend = *device.backend;
  const model::FreeMemory memory =
      flags.memory_mb > 0
          ? model::FreeMemory::Suppose(static_cast<int64_t>(flags.memory_mb * (1 << 20)), backend)
          : model::FreeMemory::Measure(backend);

  ASSIGN_OR_RETURN(const hub::HeaderFiles files, FetchWithoutWeights(flags.model));
  serving::FetchedModel model = {flags.model, files.path, PlanningOptions(flags)};
  hub::HeaderFiles draft;
  if (!flags.model.draft.empty()) {
    ASSIGN_OR_RETURN(draft, FetchWithoutWeights({.model = flags.model.draft}));
    model.draft = draft.path;
  }

  Inspection found;
  found.device = backend.device();
  const model::ModelOrder stored = serving::ToModelOrder(model);
  ASSIGN_OR_RETURN(found.outline, model::OutlineModel(stored));
  ASSIGN_OR_RETURN(found.basis, FindBasis(stored));
  found.question = {serving::ToModelOrder(AsServed(model)), flags.max_batch > 0, memory};
  found.fit = model::AssessFit(found.question, backend);
  return found;
}

}  // namespace

absl::Status RunInspect(const InspectFlags& flags) {
  ASSIGN_OR_RETURN(const Inspection found, Inspect(flags));
  if (flags.json) {
    PrintAsJson(flags, found);
  } else {
    PrintAsText(flags, found);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
