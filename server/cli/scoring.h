// What `eval` and `quantize` share: reading a text, and printing how a model scored on it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/eval/evaluate.h"
#include "server/records/records.h"
#include "server/text/model_text.h"

namespace bitsift {

// Also prints the reader's notes.
absl::StatusOr<RecordFile> ReadDocuments(const std::string& path);

// Windows of `width` tokens, end to end, that each start as a prompt does. At most `windows` of
// them, unless that is 0.
absl::StatusOr<std::vector<int32_t>> TokenizeToScore(const RecordFile& file, const ModelText& model,
                                                     int width, int windows);

void PrintScores(const Evaluation& result);

}  // namespace bitsift
