// From a model's name to a model on a device, in an order that finds quick faults first: the
// device, then the configuration, the download, the tokenizer, and last the weights.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "kernels/devices.h"
#include "kernels/gpu_options.h"
#include "server/engine/draft/options.h"
#include "server/hub/hub.h"
#include "server/model/model.h"
#include "server/text/common/text_documents.h"
#include "server/text/model_text.h"

namespace bitsift::serving {

// Which model to load, where to, and in what form. Every command that loads one takes these.
struct LoadSettings {
  std::string model;  // a folder, a GGUF file, or a Hugging Face name
  std::string device = "auto";
  GpuOptions gpu = {.tune_seconds = 20};
  int threads = 0;  // 0: one for each core
  model::WeightOptions weights;
  KvType kv_type = KvType::kF16;
  int64_t expert_cache_mb = 0;
  int64_t weight_cache_mb = 65536;  // on disk, for what is quantized at load; 0 for no cache
  bool full_head = false;
  model::Speculation speculation = model::Speculation::kOff;
  std::string draft;     // as `model`; empty for none
  int draft_tokens = 0;  // as in SpeculationOptions
};

engine::SpeculationOptions SpeculationOf(const LoadSettings& settings);

int ThreadCount(const LoadSettings& settings);

// A GPU checks the first operation of each kind, and lets no two overlap, until a model's
// self-check takes over. That covers `quantize`, which runs layers without loading a model.
absl::StatusOr<OpenedDevice> OpenDevice(const LoadSettings& settings);

enum class WantedFiles { kWeights, kWeightsAndText };

// The model's folder or GGUF file, downloaded if need be. Random weights need no weight files.
// `chat_template` is one that will take the place of the model's.
absl::StatusOr<std::filesystem::path> FetchModel(
    const LoadSettings& settings, WantedFiles files, const Progress& progress,
    const hub::HubLog& log, const std::optional<std::string>& chat_template = {});

// `path` is what FetchModel gave. A quantized folder's tokenizer is held to its checksums.
absl::StatusOr<text::TextDocuments> ReadTextDocuments(const std::filesystem::path& path);

// Ids past the tokenizer's have no text, so the rows that pad a model's vocabulary are left out.
LoadSettings WithoutPadding(LoadSettings settings, const std::optional<text::ModelText>& text);

// Takes a remark on what a model leaves unused.
using NoteTaker = std::function<void(const std::string&)>;

// A model that FetchModel has found. Its weights, cache type, expert cache, head, speculation and
// threads follow `settings`, and the rest `options`.
struct FetchedModel {
  LoadSettings settings;
  std::filesystem::path path;
  model::ModelOptions options;
  std::optional<std::filesystem::path> draft;  // as FetchDraft gave it
};

// Where weights that were quantized at load are kept for the next start.
std::filesystem::path WeightCacheFolder();

// Puts into that cache what a server with these settings would quantize, and needs no device. Fails
// unless all of it is then there. `path` is what FetchModel gave.
absl::Status FillWeightCache(const LoadSettings& settings, const std::filesystem::path& path,
                             const Progress& progress, const NoteTaker& note);

// As model::LoadModels, through the weight cache of the first model's settings.
absl::StatusOr<std::vector<std::unique_ptr<model::Model>>> LoadModels(
    std::span<const FetchedModel> fetched, std::unique_ptr<Backend> backend, const NoteTaker& note);

absl::StatusOr<std::unique_ptr<model::Model>> LoadModel(const FetchedModel& fetched,
                                                        std::unique_ptr<Backend> backend,
                                                        const NoteTaker& note);

}  // namespace bitsift::serving
