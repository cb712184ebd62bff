#include "server/cli/quantize.h"

#include <algorithm>

#include "base/status.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/cli/scoring.h"
#include "server/quantize/quantizer.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {
namespace {

quantizer::Recipe RecipeOf(const QuantizeFlags& flags) {
  quantizer::Recipe recipe = flags.recipe;
  recipe.stages = flags.method.stages;
  if (!recipe.format && !recipe.bits_per_weight) {
    recipe.format = flags.method.format;
    recipe.bits_per_weight = flags.method.bits_per_weight;
    recipe.budget_is_binding = false;
  }
  const bool shrinks = recipe.layers.count > 0 || recipe.pruned_share > 0;
  recipe.stages.distill = (recipe.stages.distill || shrinks) && !flags.no_distill;
  return recipe;
}

absl::Status AddCalibration(const QuantizeFlags& flags, const text::ModelText& text,
                            quantizer::Job& job) {
  ASSIGN_OR_RETURN(const records::RecordFile file, ReadDocuments(flags.calibration));
  absl::StatusOr<quantizer::Calibration> calibration = quantizer::MakeCalibration(
      file.records, text,
      {.tokens = flags.calibration_tokens,
       .window = job.window,
       .held_out_windows = flags.eval_text.empty() ? flags.eval_windows : 0,
       .seed = job.recipe.seed});
  RETURN_IF_ERROR(WithContext(calibration.status(), flags.calibration));
  for (const std::string& note : calibration->notes) PrintNote(file.name + ": " + note);
  job.held_out = std::move(calibration->held_out);
  // Even plain rounding gains from knowing which inputs are large.
  const bool rounds = job.recipe.format && IsQuantized(job.recipe.format->codec);
  if (!job.recipe.needs_text() && !rounds) return absl::OkStatus();
  job.windows = std::move(calibration->windows);
  if (const int64_t found = eval::CountTokens(job.windows); found < flags.calibration_tokens) {
    job.warnings.push_back(absl::StrFormat(
        "the calibration text gives %d tokens (and %d held out), of the %d that were asked for",
        found, job.held_out.size(), flags.calibration_tokens));
  }
  return absl::OkStatus();
}

absl::Status AddEvalText(const QuantizeFlags& flags, const text::ModelText& text,
                         quantizer::Job& job) {
  ASSIGN_OR_RETURN(const records::RecordFile file, ReadDocuments(flags.eval_text));
  if (flags.eval_windows == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(job.held_out, TokenizeToScore(file, text, job.window, flags.eval_windows));
  return absl::OkStatus();
}

void PrintOutcome(const QuantizeFlags& flags, const quantizer::Report& report) {
  PrintRow(stdout, "Model",
           absl::StrFormat("%s (%s, %d of %d layers)", flags.output, report.architecture,
                           report.layers.size(), report.original_layers));
  PrintRow(
      stdout, "Size",
      absl::StrFormat("%s, from %s; %.3f bits a weight in the layers", DescribeBytes(report.bytes),
                      DescribeBytes(report.original_bytes), report.BitsPerWeight()));
  if (report.evaluation) {
    PrintRow(stdout, "Tokens",
             absl::StrFormat("%d held out and scored", report.evaluation->tokens));
    PrintScores(*report.evaluation);
  } else if (flags.eval_windows > 0) {
    PrintRow(stdout, "Quality",
             flags.calibration.empty() ? "not measured: that needs --calibration or --eval-text"
                                       : "not measured: that needs more text, or --eval-text");
  }
  PrintRow(stdout, "Report", (std::filesystem::path(flags.output) / "report.html").string());
}

}  // namespace

absl::Status RunQuantize(const QuantizeFlags& flags) {
  quantizer::Job job{.output = flags.output, .recipe = RecipeOf(flags)};
  if (job.recipe.needs_text() && flags.calibration.empty()) {
    return Invalid(
        "this recipe needs text like the model's future inputs: give --calibration FILE. Only "
        "--method round, rotate, fp8 and none can do without, and a list of --keep-layers with "
        "--no-distill");
  }
  ProgressDisplay display;
  job.progress = display.AsProgress();
  job.note = PrintNote;
  job.threads = serving::ThreadCount(flags.model);
  job.open_device = [&]() -> absl::StatusOr<std::unique_ptr<Backend>> {
    ASSIGN_OR_RETURN(OpenedDevice device, serving::OpenDevice(flags.model));
    return std::move(device.backend);
  };
  RETURN_IF_ERROR(job.open_device().status());
  ASSIGN_OR_RETURN(job.model,
                   serving::FetchModel(flags.model, serving::WantedFiles::kWeightsAndText,
                                       job.progress, PrintedHubLog()));
  ASSIGN_OR_RETURN(const model::ModelSummary summary, model::InspectModel(job.model, {}));
  if (flags.window > summary.trained_context) {
    return Invalid("--window: expected at most the model's context of %d, got %d",
                   summary.trained_context, flags.window);
  }
  job.window = flags.window > 0 ? flags.window
                                : std::min(QuantizeFlags::kUsualWindow, summary.trained_context);
  ASSIGN_OR_RETURN(job.documents, serving::ReadTextDocuments(job.model));
  ASSIGN_OR_RETURN(const text::ModelText text, text::ModelText::Parse(job.documents));
  if (!flags.calibration.empty()) RETURN_IF_ERROR(AddCalibration(flags, text, job));
  if (!flags.eval_text.empty()) RETURN_IF_ERROR(AddEvalText(flags, text, job));
  for (const std::string& warning : job.warnings) PrintRow(stderr, "Warning", warning);

  ASSIGN_OR_RETURN(const quantizer::Outcome outcome, quantizer::QuantizeModel(job));
  for (const std::string& warning : outcome.report.warnings) {
    if (std::ranges::count(job.warnings, warning) == 0) PrintRow(stderr, "Warning", warning);
  }
  if (flags.json) {
    absl::PrintF("%s\n", outcome.json);
  } else {
    PrintOutcome(flags, outcome.report);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::cli
