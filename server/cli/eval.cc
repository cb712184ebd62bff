#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/cli/commands.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/cli/scoring.h"
#include "server/eval/evaluate.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {
namespace {

// A model that is checked and on disk, but not yet loaded.
struct Candidate {
  serving::LoadSettings flags;
  std::filesystem::path folder;
  int trained_context = 0;
};

absl::StatusOr<Candidate> Find(const serving::LoadSettings& flags, serving::WantedFiles files,
                               const Progress& progress) {
  ASSIGN_OR_RETURN(std::filesystem::path folder,
                   serving::FetchModel(flags, files, progress, PrintedHubLog()));
  ASSIGN_OR_RETURN(const model::ModelSummary summary, model::InspectModel(folder, flags.weights));
  return Candidate{flags, std::move(folder), summary.trained_context};
}

// The baseline has the model's device, weights as they are stored, and an unquantized KV cache.
serving::LoadSettings BaselineFlags(const EvalFlags& flags) {
  serving::LoadSettings baseline = flags.model;
  baseline.model = *flags.baseline;
  baseline.weights = {};
  if (baseline.kv_type != KvType::kF32) baseline.kv_type = KvType::kF16;
  return baseline;
}

absl::StatusOr<std::vector<int32_t>> Tokenize(const std::filesystem::path& folder,
                                              const records::RecordFile& file, int width,
                                              int windows) {
  ASSIGN_OR_RETURN(const text::TextDocuments documents, serving::ReadTextDocuments(folder));
  ASSIGN_OR_RETURN(const text::ModelText text, text::ModelText::Parse(documents));
  return TokenizeToScore(file, text, width, windows);
}

void PrintAsJson(const EvalFlags& flags, const model::ModelInfo& info, int context,
                 const eval::Evaluation& result) {
  nlohmann::ordered_json report = {{"model", flags.model.model},
                                   {"format", info.format},
                                   {"device", info.device.name},
                                   {"context", context},
                                   {"windows", result.windows},
                                   {"tokens", result.tokens},
                                   {"perplexity", result.perplexity},
                                   {"baseline_perplexity", nullptr},
                                   {"kl", nullptr},
                                   {"top1_agreement", nullptr}};
  if (result.baseline) {
    report["baseline_perplexity"] = result.baseline->perplexity;
    report["kl"] = result.baseline->kl;
    report["top1_agreement"] = result.baseline->top1_agreement;
  }
  if (result.head_agreement) {
    report["head_agreement"] = {{"greedy", result.head_agreement->greedy},
                                {"top_k", result.head_agreement->top_k}};
  }
  PrintJson(report);
}

void PrintAsText(const EvalFlags& flags, const model::ModelInfo& info, int context,
                 const eval::Evaluation& result) {
  PrintRow(stdout, "Model", absl::StrFormat("%s (%s)", flags.model.model, DescribeModel(info)));
  PrintRow(stdout, "Device", DescribeDevice(info.device));
  PrintRow(stdout, "Tokens",
           absl::StrFormat("%d scored, in %d x %d", result.tokens, result.windows, context));
  if (result.head_agreement) {
    PrintRow(
        stdout, "Head",
        absl::StrFormat("%.4f%% of greedy picks agree, and %.4f%% of top-k draws",
                        100 * result.head_agreement->greedy, 100 * result.head_agreement->top_k));
  }
  PrintScores(result);
}

}  // namespace

absl::Status RunEval(const EvalFlags& flags) {
  ASSIGN_OR_RETURN(const records::RecordFile file, ReadDocuments(flags.text));
  ProgressDisplay display;
  const Progress progress = display.AsProgress();
  ASSIGN_OR_RETURN(OpenedDevice device, serving::OpenDevice(flags.model));
  ASSIGN_OR_RETURN(const Candidate subject,
                   Find(flags.model, serving::WantedFiles::kWeightsAndText, progress));

  int longest = subject.trained_context;
  std::optional<Candidate> rival;
  if (flags.baseline) {
    ASSIGN_OR_RETURN(rival,
                     Find(BaselineFlags(flags), serving::WantedFiles::kWeightsAndText, progress));
    longest = std::min(longest, rival->trained_context);
  }
  if (flags.context > longest) {
    return Invalid("--context: expected at most the model's own %d, got %d", longest,
                   flags.context);
  }
  const int wanted =
      flags.context > 0 ? flags.context : std::min(EvalFlags::kUsualContext, longest);
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   Tokenize(subject.folder, file, wanted, flags.windows));
  if (rival) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> rival_tokens,
                     Tokenize(rival->folder, file, wanted, flags.windows));
    if (rival_tokens != tokens)
      return Invalid("--baseline: its tokenizer or chat template gives other ids for %s",
                     flags.text);
  }
  const int context = std::min<int64_t>(wanted, std::ssize(tokens));

  const model::ModelOptions options = {.context = context, .max_batch = 1, .progress = progress};
  std::vector<serving::FetchedModel> fetched = {{subject.flags, subject.folder, options}};
  if (rival) fetched.push_back({rival->flags, rival->folder, options});
  // Scores need every logit, so a copy of the head would go unused.
  for (serving::FetchedModel& one : fetched) one.settings.full_head |= !flags.check_head;
  ASSIGN_OR_RETURN(const auto models, LoadModels(fetched, std::move(device.backend), PrintNote));
  model::Model& model = *models.front();
  model::Model* const baseline = rival ? models.back().get() : nullptr;
  ASSIGN_OR_RETURN(const eval::Evaluation result, eval::Evaluate(model, baseline, tokens,
                                                                 {.context = context,
                                                                  .windows = flags.windows,
                                                                  .weight_bits = flags.weight_bits,
                                                                  .check_head = flags.check_head,
                                                                  .progress = progress}));
  if (flags.json) {
    PrintAsJson(flags, model.info(), context, result);
  } else {
    PrintAsText(flags, model.info(), context, result);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
