#include "server/cli/scoring.h"

#include "base/status.h"
#include "server/cli/report.h"
#include "server/eval/windows.h"
#include "server/records/record_tokens.h"

namespace bitsift::cli {

absl::StatusOr<records::RecordFile> ReadDocuments(const std::string& path) {
  ASSIGN_OR_RETURN(records::RecordFile file,
                   records::ReadRecords(path, records::RecordUse::kDocuments));
  for (const std::string& note : file.notes) PrintNote(note);
  return file;
}

absl::StatusOr<std::vector<int32_t>> TokenizeToScore(const records::RecordFile& file,
                                                     const text::ModelText& model, int width,
                                                     int windows) {
  const int64_t most = windows > 0 ? int64_t{windows} * width : INT64_MAX;
  std::vector<std::string> notes;
  const absl::StatusOr<std::vector<int32_t>> tokens =
      records::EncodeRecords(file.records, model, most, notes);
  RETURN_IF_ERROR(WithContext(tokens.status(), file.name));
  for (const std::string& note : notes) PrintNote(file.name + ": " + note);
  std::vector<int32_t> joined =
      eval::JoinWindows(eval::CutWindows(*tokens, {model.tokenizer().prefix_ids(), width, most}));
  if (joined.size() >= 2) return joined;
  return Invalid("%s is too short to score: expected 2 tokens or more, got %d", file.name,
                 joined.size());
}

void PrintScores(const eval::Evaluation& result) {
  if (!result.baseline) {
    PrintRow(stdout, "Perplexity", absl::StrFormat("%.4f", result.perplexity));
    return;
  }
  const eval::BaselineComparison& baseline = *result.baseline;
  PrintRow(
      stdout, "Perplexity",
      absl::StrFormat("%.4f, %+.2f%% on the baseline's %.4f", result.perplexity,
                      100 * (result.perplexity / baseline.perplexity - 1), baseline.perplexity));
  PrintRow(stdout, "KL", absl::StrFormat("%.5f nats a token", baseline.kl));
  PrintRow(stdout, "Top-1", absl::StrFormat("%.2f%% agree", 100 * baseline.top1_agreement));
}

}  // namespace bitsift::cli
