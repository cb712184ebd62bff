#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/status.h"
#include "server/cli/commands.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/cli/scoring.h"
#include "server/eval/benchmark.h"
#include "server/serving/models/draft_loading.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {
namespace {

void PrintAsJson(const BenchFlags& flags, const model::ModelInfo& info,
                 const eval::BenchmarkResult& result) {
  nlohmann::ordered_json report = {{"model", flags.model.model},
                                   {"architecture", info.architecture},
                                   {"format", info.format},
                                   {"device", info.device.name},
                                   {"device_description", info.device.description},
                                   {"weight_bytes", info.weight_bytes},
                                   {"prompt_tokens", flags.prompt_tokens},
                                   {"new_tokens", flags.new_tokens},
                                   {"streams", flags.streams},
                                   {"prefill_tokens_per_s", result.prefill.median},
                                   {"decode_tokens_per_s", result.decode.median},
                                   {"prefill_runs", result.prefill.runs},
                                   {"decode_runs", result.decode.runs},
                                   {"decode_start", result.decode_start},
                                   {"decode_weight_bytes_per_step", result.weight_bytes_per_step},
                                   {"draft_tokens", result.draft_tokens},
                                   {"accepted_draft_tokens", result.accepted_draft_tokens}};
  if (flags.decode_only) report["prefill_tokens_per_s"] = nullptr;
  PrintJson(report);
}

std::string Describe(const eval::Throughput& throughput, int streams, int tokens) {
  const auto [slowest, fastest] = std::ranges::minmax(throughput.runs);
  return absl::StrFormat("%.1f tokens/s (%d x %d tokens; median of %d, from %.1f to %.1f)",
                         throughput.median, streams, tokens, throughput.runs.size(), slowest,
                         fastest);
}

void PrintAsText(const BenchFlags& flags, const model::ModelInfo& info,
                 const eval::BenchmarkResult& result) {
  PrintRow(stdout, "Model", absl::StrFormat("%s (%s)", flags.model.model, DescribeModel(info)));
  PrintRow(stdout, "Device", DescribeDevice(info.device));
  if (!flags.decode_only)
    PrintRow(stdout, "Prefill", Describe(result.prefill, flags.streams, flags.prompt_tokens));
  PrintRow(stdout, "Decode", Describe(result.decode, flags.streams, flags.new_tokens));
  if (flags.model.speculation == model::Speculation::kOff) return;
  PrintRow(stdout, "Drafts",
           absl::StrFormat("%d of %d guesses were accepted, for %d new tokens",
                           result.accepted_draft_tokens, result.draft_tokens,
                           int64_t{flags.repeat} * flags.streams * flags.new_tokens));
  if (!flags.text)
    PrintNote("replies to random prompts say little of speculation's gain (see --text)");
}

absl::StatusOr<std::optional<text::ModelText>> ReadModelText(const std::filesystem::path& model,
                                                             bool wanted) {
  if (!wanted) return std::nullopt;
  ASSIGN_OR_RETURN(const text::TextDocuments documents, serving::ReadTextDocuments(model));
  return text::ModelText::Parse(documents);
}

// Empty without a text. Enough tokens for every prompt to be another part of it, if it has them.
absl::StatusOr<std::vector<int32_t>> ReadPrompts(const BenchFlags& flags,
                                                 const std::optional<text::ModelText>& text) {
  if (!flags.text) return std::vector<int32_t>();
  ASSIGN_OR_RETURN(const records::RecordFile file, ReadDocuments(*flags.text));
  const int64_t prompts = (int64_t{flags.repeat} + 1) * flags.streams;
  return TokenizeToScore(file, *text, flags.prompt_tokens + 1,
                         static_cast<int>(std::min<int64_t>(prompts, INT32_MAX)));
}

}  // namespace

absl::Status RunBench(const BenchFlags& flags) {
  ASSIGN_OR_RETURN(OpenedDevice device, serving::OpenDevice(flags.model));
  ProgressDisplay display;
  const Progress progress = display.AsProgress();
  const bool reads_text = flags.text || (!flags.model.draft.empty() && !flags.model.weights.random);
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   serving::FetchModel(flags.model,
                                       reads_text ? serving::WantedFiles::kWeightsAndText
                                                  : serving::WantedFiles::kWeights,
                                       progress, PrintedHubLog()));
  ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> draft,
                   serving::FetchDraft(flags.model, folder, progress, PrintedHubLog()));
  ASSIGN_OR_RETURN(const std::optional<text::ModelText> text, ReadModelText(folder, reads_text));
  ASSIGN_OR_RETURN(const std::vector<int32_t> prompts, ReadPrompts(flags, text));

  ASSIGN_OR_RETURN(const model::ModelSummary summary,
                   model::InspectModel(folder, flags.model.weights));
  const int tokens = flags.prompt_tokens + flags.new_tokens;
  if (tokens > summary.trained_context) {
    return Invalid("--prompt-tokens and --new-tokens add up to %d, but the model's context is %d",
                   tokens, summary.trained_context);
  }
  // With one more, decoding can start where the prompt ends, and not a page earlier.
  const int context = std::min<int>(tokens + 1, summary.trained_context);
  ASSIGN_OR_RETURN(
      const std::unique_ptr<model::Model> model,
      serving::LoadModel({serving::WithoutPadding(flags.model, text),
                          folder,
                          {.context = context, .max_batch = flags.streams, .progress = progress},
                          draft},
                         std::move(device.backend), PrintNote));

  engine::Engine engine(*model, /*text=*/nullptr,
                        {.speculation = serving::SpeculationOf(flags.model)});
  ASSIGN_OR_RETURN(const eval::BenchmarkResult result,
                   eval::RunBenchmark(engine, {.prompt_tokens = flags.prompt_tokens,
                                               .new_tokens = flags.new_tokens,
                                               .streams = flags.streams,
                                               .repeat = flags.repeat,
                                               .decode_only = flags.decode_only,
                                               .weight_bits = flags.weight_bits,
                                               .text = prompts,
                                               .progress = progress}));
  if (flags.json) {
    PrintAsJson(flags, model->info(), result);
  } else {
    PrintAsText(flags, model->info(), result);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
