// From a command's flags to a model on a device, in an order that finds quick faults first: the
// device, then the configuration, the download, the tokenizer, and last the weights.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "kernels/devices.h"
#include "server/cli/flags/model_flags.h"
#include "server/hub/hub.h"
#include "server/model/model.h"
#include "server/text/common/text_documents.h"

namespace bitsift {

int ThreadCount(const ModelFlags& flags);

// A GPU checks the first operation of each kind, and lets no two overlap, until a model's
// self-check takes over. That covers `quantize`, which runs layers without loading a model.
absl::StatusOr<OpenedDevice> OpenDevice(const ModelFlags& flags);

enum class Files { kWeights, kWeightsAndText };

// Prints on standard error.
HubLog PrintedHubLog();

// The model's folder or GGUF file, downloaded if need be. Random weights need no weight files.
// `chat_template` is one that will take the place of the model's.
absl::StatusOr<std::filesystem::path> FetchModel(
    const ModelFlags& flags, Files files, const Progress& progress,
    const HubLog& log = PrintedHubLog(), const std::optional<std::string>& chat_template = {});

// `path` is what FetchModel gave. A quantized folder's tokenizer is held to its checksums.
absl::StatusOr<TextDocuments> ReadTextDocuments(const std::filesystem::path& path);

// Takes a remark on what a model leaves unused.
using NoteTaker = std::function<void(const std::string&)>;
void PrintNote(const std::string& note);

// Loads with the flags' weights, cache type and threads, and with the rest of `options`.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const ModelFlags& flags,
                                                 const std::filesystem::path& folder,
                                                 std::unique_ptr<Backend> backend,
                                                 ModelOptions options,
                                                 const NoteTaker& note = PrintNote);

}  // namespace bitsift
