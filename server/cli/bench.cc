#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/status.h"
#include "server/cli/commands.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/eval/benchmark.h"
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
                                   {"decode_weight_bytes_per_step", result.weight_bytes_per_step}};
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
}

}  // namespace

absl::Status RunBench(const BenchFlags& flags) {
  ASSIGN_OR_RETURN(OpenedDevice device, serving::OpenDevice(flags.model));
  ProgressDisplay display;
  const Progress progress = display.AsProgress();
  ASSIGN_OR_RETURN(
      const std::filesystem::path folder,
      serving::FetchModel(flags.model, serving::WantedFiles::kWeights, progress, PrintedHubLog()));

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
      serving::LoadModel({flags.model,
                          folder,
                          {.context = context, .max_batch = flags.streams, .progress = progress}},
                         std::move(device.backend), PrintNote));

  engine::Engine engine(*model, /*text=*/nullptr);
  ASSIGN_OR_RETURN(const eval::BenchmarkResult result,
                   eval::RunBenchmark(engine, {.prompt_tokens = flags.prompt_tokens,
                                               .new_tokens = flags.new_tokens,
                                               .streams = flags.streams,
                                               .repeat = flags.repeat,
                                               .decode_only = flags.decode_only,
                                               .weight_bits = flags.weight_bits,
                                               .progress = progress}));
  if (flags.json) {
    PrintAsJson(flags, model->info(), result);
  } else {
    PrintAsText(flags, model->info(), result);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
