// Makes a quantized model's folder from an original.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/progress.h"
#include "kernels/backend.h"
#include "server/quantize/export/report.h"
#include "server/quantize/recipe.h"
#include "server/quantize/run/calibration.h"
#include "server/text/common/text_documents.h"

namespace bitsift::quantizer {

struct Job {
  std::filesystem::path model;
  std::filesystem::path output;
  Recipe recipe;
  eval::TokenWindows windows;     // at least one, if the recipe needs text
  std::vector<int32_t> held_out;  // what both models are scored on; with under two tokens, nothing
  int window = 0;                 // at least the longest of `windows`, and at most the context
  text::TextDocuments documents;  // to copy
  std::vector<std::string> warnings;  // that the report should repeat

  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> open_device;
  int threads = 1;
  Progress progress = [](std::string_view /*task*/, int64_t /*done*/, int64_t /*total*/) {};
  std::function<void(const std::string&)> note = [](const std::string& /*remark*/) {};
};

struct Outcome {
  Report report;
  std::string json;  // as in the folder's report.json
};

// The output appears whole, or not at all. The same job on one machine and device gives the same
// bytes, with any number of threads, and whether or not it was interrupted.
absl::StatusOr<Outcome> QuantizeModel(const Job& asked);

}  // namespace bitsift::quantizer
