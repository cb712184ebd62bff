// What a run made, and what that lost.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "server/eval/evaluate.h"

namespace bitsift::quantizer {

// A matrix, or the same matrix of all of a layer's experts.
struct MatrixReport {
  static constexpr int kNoLayer = -1;

  std::string name;      // in the original; of the first, for experts
  int layer = kNoLayer;  // in the original
  bool is_router = false;
  std::string format;
  int64_t parameters = 0;
  int64_t bytes = 0;
  double error = 0;  // that rounding added to its outputs, as a share of their root mean square
};

struct Report {
  // Of the layers' matrices, routers aside, with their scales.
  double BitsPerWeight() const;

  std::string architecture;
  std::vector<int> layers;  // those of the original that it has
  int original_layers = 0;
  int64_t original_bytes = 0;
  int64_t bytes = 0;  // of all tensors
  int64_t calibration_tokens = 0;
  std::vector<MatrixReport> matrices;
  std::vector<std::string> warnings;
  std::optional<eval::Evaluation> evaluation;
};

// Neither holds a time or a path, so equal runs give equal bytes.
Json ReportAsJson(const Report& report, const Json& recipe);
std::string ReportAsPage(const Report& report, const Json& recipe);

}  // namespace bitsift::quantizer
