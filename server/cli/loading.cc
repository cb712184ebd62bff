#include "server/cli/loading.h"

#include <malloc.h>

#include <utility>

#include "base/status.h"
#include "kernels/gpu_backend.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/checkpoint/importers/native.h"
#include "server/cli/report.h"
#include "server/text/common/tokenizer_config.h"
#include "server/text/model_text.h"

namespace bitsift {
namespace {

// Also sets `chat_fault`, if the model has a chat template that cannot be used.
absl::Status ExamineText(const std::filesystem::path& path,
                         const std::optional<std::string>& chat_template,
                         absl::Status& chat_fault) {
  ASSIGN_OR_RETURN(TextDocuments documents, ReadTextDocuments(path));
  if (chat_template) documents.SetChatTemplate(*chat_template);
  ASSIGN_OR_RETURN(const ModelText text, ModelText::Parse(documents));
  if (text.chat_status().ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(documents));
  if (!config.chat_templates.empty()) chat_fault = text.chat_status();
  return absl::OkStatus();
}

}  // namespace

int ThreadCount(const ModelFlags& flags) {
  return flags.threads > 0 ? flags.threads : DefaultThreadCount();
}

absl::StatusOr<OpenedDevice> OpenDevice(const ModelFlags& flags) {
  ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(flags.device, ThreadCount(flags), flags.gpu));
  if (GpuBackend* gpu = AsGpu(*device.backend))
    gpu->SetChecks({.packing = true, .operations = true, .serial = true});
  return device;
}

HubLog PrintedHubLog() {
  return {.commit = [](const std::string& commit) { PrintRow(stderr, "Commit", commit); },
          .warning = [](const std::string& warning) { PrintRow(stderr, "Warning", warning); }};
}

absl::StatusOr<std::filesystem::path> FetchModel(const ModelFlags& flags, Files files,
                                                 const Progress& progress, const HubLog& log,
                                                 const std::optional<std::string>& chat_template) {
  const auto examine = [&](const std::filesystem::path& model, const ResolveOptions& wanted) {
    ModelFaults faults;
    if (wanted.weights) {
      faults.loading =
          InspectModel(model, flags.weights.random ? WeightOptions() : flags.weights).status();
    }
    if (wanted.text && faults.loading.ok()) {
      faults.loading = ExamineText(model, chat_template, faults.chat);
    }
    return faults;
  };
  absl::StatusOr<std::filesystem::path> path =
      ResolveModel(flags.model, {.text = files == Files::kWeightsAndText,
                                 .weights = !flags.weights.random,
                                 .check = CheckModelConfig,
                                 .examine = examine,
                                 .progress = progress,
                                 .log = log});
  if (!path.ok()) return WithGgufChoices(path.status(), flags.model);
  return path;
}

absl::StatusOr<TextDocuments> ReadTextDocuments(const std::filesystem::path& path) {
  if (!IsGgufPath(path)) {
    ASSIGN_OR_RETURN(TextDocuments documents, TextDocuments::Read(path));
    RETURN_IF_ERROR(VerifyTokenizer(path, documents.files));
    return documents;
  }
  TextDocuments documents = {.origin = path};
  ASSIGN_OR_RETURN(documents.files, ReadGgufTextFiles(path));
  return documents;
}

void PrintNote(const std::string& note) { PrintRow(stderr, "Note", note); }

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const ModelFlags& flags,
                                                 const std::filesystem::path& folder,
                                                 std::unique_ptr<Backend> backend,
                                                 ModelOptions options, const NoteTaker& note) {
  options.weights = flags.weights;
  options.kv_type = flags.kv_type;
  options.expert_cache_bytes = flags.expert_cache_mb << 20;
  options.full_head = flags.full_head;
  options.threads = ThreadCount(flags);
  absl::StatusOr<std::unique_ptr<Model>> model = LoadModel(folder, std::move(backend), options);
  // Parsing and converting have freed much, in pieces that the allocator would otherwise keep.
  malloc_trim(0);
  if (model.ok()) {
    for (const std::string& remark : (*model)->info().notes) note(remark);
    const bool all_in_bytes =
        HasByteKernels((*model)->limits().codec) && (*model)->info().experts == 0;
    if (flags.gpu.activations != GemmType::k16Bit && !all_in_bytes) {
      note("--activations applies only to int4, int8 and fp8 weights, and not to experts");
    }
  }
  return model;
}

}  // namespace bitsift
