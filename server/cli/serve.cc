#include <algorithm>
#include <csignal>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "clients/cpp/signal_watcher.h"
#include "clients/cpp/utf8.h"
#include "server/api/grpc_server.h"
#include "server/cli/commands.h"
#include "server/cli/loading.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/engine/served_model.h"
#include "server/text/chat_template.h"

namespace bitsift {
namespace {

// Why the server should stop: OK for a signal, or the device's fault. Thread-safe.
class StopCause {
 public:
  // The first fault is kept, even if it comes after a signal.
  void Report(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    reported_ = true;
    status_.Update(status);
  }

  absl::Status Await() {
    const absl::MutexLock lock(&mutex_, absl::Condition(&reported_));
    return status_;
  }

 private:
  absl::Mutex mutex_;
  bool reported_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

std::string ModelName(const ServeFlags& flags) {
  if (!flags.name.empty()) return flags.name;
  std::error_code error;
  const std::filesystem::path path = flags.model.model;
  if (is_regular_file(path, error)) return path.filename();
  if (!is_directory(path, error)) return flags.model.model;
  // The empty last part makes "a/b", "a/b/" and "a/b/." end alike.
  const std::filesystem::path folder = std::filesystem::absolute(flags.model.model, error) / "";
  return folder.lexically_normal().parent_path().filename();
}

absl::StatusOr<std::optional<std::string>> ReadTemplateFlag(const ServeFlags& flags) {
  if (!flags.chat_template) return std::nullopt;
  absl::StatusOr<std::string> source = ReadChatTemplateFile(*flags.chat_template);
  RETURN_IF_ERROR(WithContext(source.status(), "--chat-template"));
  return *std::move(source);
}

// Random weights may go without a tokenizer.
absl::StatusOr<std::optional<ModelText>> LoadText(const ServeFlags& flags,
                                                  const std::filesystem::path& folder,
                                                  const std::optional<std::string>& chat_template) {
  ASSIGN_OR_RETURN(TextDocuments documents, ReadTextDocuments(folder));
  if (chat_template) {
    documents.SetChatTemplate(*chat_template);
    ASSIGN_OR_RETURN(ModelText text, ModelText::Parse(documents));
    RETURN_IF_ERROR(WithContext(text.chat_status(), "--chat-template"));
    return text;
  }
  if (flags.model.weights.random && documents.Find("tokenizer.json") == nullptr) {
    return std::nullopt;
  }
  return ModelText::Parse(documents);
}

// Ids past the tokenizer's have no text, so the rows that pad a model's vocabulary are left out.
ModelFlags WithoutPadding(ModelFlags flags, const std::optional<ModelText>& text) {
  if (flags.weights.random || !text) return flags;
  flags.weights.vocabulary = text->tokenizer().size();
  for (const int32_t id : text->defaults().eos_ids) {
    if (id < INT32_MAX) flags.weights.vocabulary = std::max(flags.weights.vocabulary, id + 1);
  }
  return flags;
}

absl::StatusOr<std::unique_ptr<ServedModel>> Load(const ServeFlags& flags,
                                                  std::unique_ptr<Backend> backend,
                                                  StopCause& stop) {
  std::string name = ModelName(flags);
  RETURN_IF_ERROR(CheckUtf8("the model's name (see --name)", name));
  ASSIGN_OR_RETURN(const std::optional<std::string> chat_template, ReadTemplateFlag(flags));
  ProgressDisplay display;
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   FetchModel(flags.model, Files::kWeightsAndText, display.AsProgress()));

  ASSIGN_OR_RETURN(std::optional<ModelText> text, LoadText(flags, folder, chat_template));
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model,
                   LoadModel(WithoutPadding(flags.model, text), folder, std::move(backend),
                             {.context = flags.context,
                              .max_batch = flags.max_batch,
                              .kv_cache_bytes = flags.kv_cache_mb << 20,
                              .memory_fraction = flags.memory_fraction,
                              .progress = display.AsProgress()}));
  EngineOptions options = {
      .max_queue = flags.max_queue,
      .on_failure = [&stop](const absl::Status& fault) { stop.Report(fault); }};
  return std::make_unique<ServedModel>(std::move(name), std::move(model), std::move(text),
                                       std::move(options));
}

std::string DescribeContext(const ServeFlags& flags, const ServedModel& model) {
  const StepLimits& limits = model.limits();
  std::string text = absl::StrFormat("%d tokens", limits.context);
  if (flags.context == 0 && limits.context < model.info().trained_context) {
    absl::StrAppendFormat(&text, ", shortened from %d to fit in memory (see --kv-cache-mb)",
                          model.info().trained_context);
  }
  absl::StrAppendFormat(&text, "; %d requests at once, and %d waiting", limits.sequences,
                        flags.max_queue);
  return text;
}

// What is odd in the model's files, and would otherwise show only in replies.
void PrintWarnings(const ModelText& text, int vocabulary) {
  const GenerationDefaults& defaults = text.defaults();
  if (text.tokenizer().size() > vocabulary) {
    PrintRow(stderr, "Warning",
             absl::StrFormat("tokenizer.json has %d tokens but the model has %d: prompts that use "
                             "the rest will fail",
                             text.tokenizer().size(), vocabulary));
  }
  if (!defaults.eos_ids.empty() && defaults.eos_ids.back() >= vocabulary) {
    PrintRow(stderr, "Warning",
             absl::StrFormat("the end-of-text id %d is beyond the model's %d tokens",
                             defaults.eos_ids.back(), vocabulary));
  }
  if (!defaults.ignored.empty()) {
    PrintRow(
        stderr, "Warning",
        "these generation settings are not followed: " + absl::StrJoin(defaults.ignored, ", "));
  }
}

void PrintSummary(const ServeFlags& flags, const ServedModel& model,
                  const std::string& why_not_gpu) {
  const ModelInfo& info = model.info();
  PrintRow(stderr, "Model", absl::StrFormat("%s (%s)", model.name(), DescribeModel(info)));
  PrintRow(stderr, "Device", DescribeDevice(info.device));
  if (!why_not_gpu.empty()) PrintRow(stderr, "No GPU", why_not_gpu);
  PrintRow(stderr, "Memory",
           absl::StrFormat("%s of weights, up to %s of KV cache, %s of scratch",
                           DescribeBytes(info.weight_bytes), DescribeBytes(info.kv_cache_bytes),
                           DescribeBytes(info.scratch_bytes)));
  if (info.cached_experts > 0) {
    PrintRow(stderr, "Experts",
             absl::StrFormat("%s of the weights stay on the host; the GPU holds %d of %d",
                             DescribeBytes(info.expert_bytes), info.cached_experts, info.experts));
  }
  PrintRow(stderr, "Context", DescribeContext(flags, model));
  if (model.text() == nullptr) {
    PrintRow(stderr, "No text", "there is no tokenizer.json, so requests must give token ids");
    return;
  }
  if (const absl::Status& chat = model.text()->chat_status(); !chat.ok()) {
    PrintRow(stderr, "No chat", std::string(chat.message()));
  }
  PrintWarnings(*model.text(), model.limits().vocabulary);
}

// As one word of a shell command.
std::string ShellWord(const std::string& text) {
  for (const char c : text) {
    if (!absl::ascii_isalnum(c) && std::string_view("/._-:").find(c) == std::string_view::npos) {
      return "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
    }
  }
  return text;
}

void PrintCallsToTry(const ServeFlags& flags, const ServedModel& model,
                     const ListenAddress& address) {
  const std::string program = ShellWord(flags.program);
  const std::string server = ShellWord(address.ToString());
  const std::string server_flag = server == kDefaultGrpcAddress ? "" : " --server " + server;
  const char* input = R"("prompt": "Once upon a time")";
  absl::FPrintF(stderr, "\nTry, in another terminal:\n");
  if (model.text() == nullptr) {
    input = R"("tokens": {"ids": [1, 2, 3]})";
  } else if (model.text()->chat_status().ok()) {
    absl::FPrintF(stderr, "  %s generate%s 'Why is the sky blue?'\n", program, server_flag);
    absl::FPrintF(stderr, "  %s chat%s\n", program, server_flag);
  } else {
    absl::FPrintF(stderr, "  %s generate%s --max-tokens 32 'Once upon a time'\n", program,
                  server_flag);
  }
  absl::FPrintF(stderr,
                "  grpcurl -plaintext -d '{%s, \"max_tokens\": 16}' %s "
                "bitsift.v1.Inference/Generate\n\n",
                input, server);
}

}  // namespace

absl::Status RunServe(const ServeFlags& flags) {
  const absl::Time start = absl::Now();
  // A log reader that goes away must not take the server with it.
  std::signal(SIGPIPE, SIG_IGN);
  RETURN_IF_ERROR(WithContext(CheckCanListen(flags.grpc), "--grpc"));
  ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(flags.model));
  StopCause stop;
  ASSIGN_OR_RETURN(const std::unique_ptr<ServedModel> model,
                   Load(flags, std::move(device.backend), stop));

  const SignalWatcher watcher({SIGINT, SIGTERM}, [&stop] { stop.Report(absl::OkStatus()); });
  PrintSummary(flags, *model, device.why_not_gpu);
  ASSIGN_OR_RETURN(const std::unique_ptr<GrpcServer> server, GrpcServer::Start(flags.grpc, *model));
  PrintCallsToTry(flags, *model, server->address());
  absl::FPrintF(stderr, "Ready in %.2f s, listening on %s\n",
                absl::ToDoubleSeconds(absl::Now() - start), server->address().ToString());

  if (stop.Await().ok()) {
    absl::FPrintF(stderr, "Stopping: live requests have %g s, or until a second signal\n",
                  flags.grace_seconds);
    server->Stop(absl::Seconds(flags.grace_seconds));
  }
  return stop.Await();
}

}  // namespace bitsift
