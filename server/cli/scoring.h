// What `eval` and `quantize` share: reading a text, and printing how a model scored on it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/eval/evaluate.h"
#include "server/records/records.h"
#include "server/text/model_text.h"

namespace bitsift::cli {

// Also prints the reader's notes.
absl::StatusOr<records::RecordFile> ReadDocuments(const std::string& path);

// Windows of `width` tokens, end to end, that each start as a prompt does. At most `windows` of
// them, unless that is 0.
absl::StatusOr<std::vector<int32_t>> TokenizeToScore(const records::RecordFile& file,
                                                     const text::ModelText& model, int width,
                                                     int windows);

void PrintScores(const eval::Evaluation& result);

}  // namespace bitsift::cli
