#include "server/cli/serve/serve_report.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "server/cli/report.h"

namespace bitsift::cli {
namespace {

std::string DescribeContext(const ServeFlags& flags, const serving::ServedModel& model) {
  const model::StepLimits& limits = model.limits();
  std::string text = absl::StrFormat("%d tokens", limits.context);
  if (flags.context == 0 && limits.context < model.info().trained_context) {
    absl::StrAppendFormat(&text, ", shortened from %d to fit in memory (see --kv-cache-mb)",
                          model.info().trained_context);
  }
  absl::StrAppendFormat(&text, "; %d requests at once, and %d waiting", limits.sequences,
                        flags.max_queue);
  return text;
}

// Replies would otherwise end early for no reason that a client can see.
void LogEndings(Log& log, const text::GenerationDefaults& defaults) {
  std::vector<std::string> endings;
  if (defaults.max_tokens)
    endings.push_back(absl::StrFormat("within %d tokens", *defaults.max_tokens));
  if (!defaults.stop.empty()) endings.emplace_back("at its stop_strings");
  if (endings.empty()) return;
  LogRow(log, "Replies",
         absl::StrFormat("by generation_config.json they end %s, unless a request says otherwise",
                         absl::StrJoin(endings, " or ")));
}

// What is odd in the model's files, and would otherwise show only in replies.
void LogWarnings(Log& log, const text::ModelText& text, int vocabulary) {
  const text::GenerationDefaults& defaults = text.defaults();
  if (text.tokenizer().size() > vocabulary) {
    LogWarning(
        log, absl::StrFormat("tokenizer.json has %d tokens but the model has %d: prompts that use "
                             "the rest will fail",
                             text.tokenizer().size(), vocabulary));
  }
  if (!defaults.eos_ids.empty() && defaults.eos_ids.back() >= vocabulary) {
    LogWarning(log, absl::StrFormat("the end-of-text id %d is beyond the model's %d tokens",
                                    defaults.eos_ids.back(), vocabulary));
  }
  if (!defaults.ignored.empty()) {
    LogWarning(log, "these generation settings are not followed: " +
                        absl::StrJoin(defaults.ignored, ", "));
  }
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

}  // namespace

void LogRow(Log& log, const char* label, const std::string& message) {
  log.Remark(LogLevel::kInfo, label, message, FormatRow(label, message));
}

void LogWarning(Log& log, const std::string& message) {
  log.Remark(LogLevel::kWarning, "Warning", message, FormatRow("Warning", message));
}

void LogSummary(Log& log, const ServeFlags& flags, const serving::ServedModel& model,
                const std::string& why_not_gpu) {
  const model::ModelInfo& info = model.info();
  LogRow(log, "Model", absl::StrFormat("%s (%s)", model.name(), DescribeModel(info)));
  LogRow(log, "Device", DescribeDevice(info.device));
  if (info.self_check_time) {
    LogRow(log, "Check",
           absl::StrFormat("the GPU passed its self-check in %.2f s, and holds %d graphs",
                           absl::ToDoubleSeconds(*info.self_check_time), info.graphs));
  }
  if (info.timed_cases > 0) {
    LogRow(log, "Tuning",
           absl::StrFormat("timed the kernels of %d shapes and batch sizes", info.timed_cases));
  }
  if (!why_not_gpu.empty()) LogRow(log, "No GPU", why_not_gpu);
  LogRow(log, "Memory",
         absl::StrFormat("%s of weights, up to %s of KV cache, %s of scratch",
                         DescribeBytes(info.weight_bytes), DescribeBytes(info.kv_cache_bytes),
                         DescribeBytes(info.scratch_bytes)));
  if (info.cached_experts > 0) {
    LogRow(log, "Experts",
           absl::StrFormat("%s of the weights stay on the host; the GPU holds %d of %d",
                           DescribeBytes(info.expert_bytes), info.cached_experts, info.experts));
  }
  if (!info.drafter.empty()) LogRow(log, "Drafts", DescribeDrafter(info));
  LogRow(log, "Context", DescribeContext(flags, model));
  if (model.text() == nullptr) {
    LogRow(log, "No text", "there is no tokenizer.json, so requests must give token ids");
    return;
  }
  if (const absl::Status& chat = model.text()->chat_status(); !chat.ok()) {
    LogRow(log, "No chat", std::string(chat.message()));
  }
  LogEndings(log, model.text()->defaults());
  LogWarnings(log, *model.text(), model.limits().vocabulary);
}

std::string CallsToTry(const ServeFlags& flags, const serving::ServedModel& model,
                       const api::ListenAddress& address) {
  const SecurityFlags& security = flags.security;
  const bool tls = !security.tls_certificate.empty();
  const bool keyed = security.user.keys || security.user.file;
  const std::string server = ShellWord(address.ToString());
  std::string options = server == kDefaultGrpcAddress ? "" : " --server " + server;
  if (flags.models.size() > 1) options += " --model " + ShellWord(model.name());
  if (tls) options += " --tls";
  if (keyed) options += " --api-key KEY";

  const std::string program = ShellWord(flags.program);
  std::string text = "\nTry, in another terminal:\n";
  const char* input = R"("prompt": "Once upon a time")";
  if (model.text() == nullptr) {
    input = R"("tokens": {"ids": [1, 2, 3]})";
  } else if (model.text()->chat_status().ok()) {
    absl::StrAppend(&text, "  ", program, " generate", options, " 'Why is the sky blue?'\n");
    absl::StrAppend(&text, "  ", program, " chat", options, "\n");
  } else {
    absl::StrAppend(&text, "  ", program, " generate", options,
                    " --max-tokens 32 'Once upon a time'\n");
  }
  if (flags.models.size() > 1) return text + "\n";
  absl::StrAppendFormat(
      &text, "  grpcurl%s%s -d '{%s, \"max_tokens\": 16}' %s bitsift.v1.Inference/Generate\n\n",
      tls ? "" : " -plaintext", keyed ? " -H 'authorization: Bearer KEY'" : "", input, server);
  return text;
}

}  // namespace bitsift::cli
