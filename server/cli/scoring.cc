#include "server/cli/scoring.h"

#include "base/status.h"
#include "base/utf8.h"
#include "server/cli/report.h"
#include "server/quantize/windows.h"

namespace bitsift {

// The last line's end is the editor's doing, and would change the score.
absl::StatusOr<std::string> ReadText(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  if (!text.empty() && !text.ends_with('\n')) text += '\n';
  return text;
}

absl::StatusOr<std::vector<int32_t>> TokenizeToScore(const Tokenizer& tokenizer,
                                                     const std::string& path,
                                                     const std::string& text, int width) {
  absl::StatusOr<std::vector<int32_t>> tokens = tokenizer.Encode(text);
  RETURN_IF_ERROR(WithContext(tokens.status(), path));
  if (tokens->size() < 2) {
    return Invalid("%s is too short to score: expected 2 tokens or more, got %d", path,
                   tokens->size());
  }
  return JoinWindows(CutWindows(*tokens, {tokenizer.prefix_ids(), width}));
}

void PrintScores(const Evaluation& result) {
  if (!result.baseline) {
    PrintRow(stdout, "Perplexity", absl::StrFormat("%.4f", result.perplexity));
    return;
  }
  const BaselineComparison& baseline = *result.baseline;
  PrintRow(
      stdout, "Perplexity",
      absl::StrFormat("%.4f, %+.2f%% on the baseline's %.4f", result.perplexity,
                      100 * (result.perplexity / baseline.perplexity - 1), baseline.perplexity));
  PrintRow(stdout, "KL", absl::StrFormat("%.5f nats a token", baseline.kl));
  PrintRow(stdout, "Top-1", absl::StrFormat("%.2f%% agree", 100 * baseline.top1_agreement));
}

}  // namespace bitsift
