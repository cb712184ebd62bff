#include "server/quantize/export/report.h"

#include <nlohmann/json.hpp>

namespace bitsift::quantizer {

double Report::BitsPerWeight() const {
  double bits = 0;
  double weights = 0;
  for (const MatrixReport& matrix : matrices) {
    if (matrix.layer == MatrixReport::kNoLayer || matrix.is_router) continue;
    bits += 8.0 * matrix.bytes;
    weights += matrix.parameters;
  }
  return bits / weights;
}

Json ReportAsJson(const Report& report, const Json& recipe) {
  Json matrices = Json::array();
  for (const MatrixReport& matrix : report.matrices) {
    matrices.push_back(
        {{"name", matrix.name},
         {"layer", matrix.layer == MatrixReport::kNoLayer ? Json() : Json(matrix.layer)},
         {"format", matrix.format},
         {"bytes", matrix.bytes},
         {"bits_per_weight", 8.0 * matrix.bytes / matrix.parameters},
         {"error", matrix.error}});
  }
  const std::optional<eval::Evaluation>& scores = report.evaluation;
  return {{"architecture", report.architecture},
          {"recipe", recipe},
          {"layers", report.layers},
          {"original_bytes", report.original_bytes},
          {"bytes", report.bytes},
          {"bits_per_weight", report.BitsPerWeight()},
          {"calibration_tokens", report.calibration_tokens},
          {"tokens", scores ? scores->tokens : 0},
          {"perplexity", scores ? Json(scores->perplexity) : Json()},
          {"baseline_perplexity", scores ? Json(scores->baseline->perplexity) : Json()},
          {"kl", scores ? Json(scores->baseline->kl) : Json()},
          {"top1_agreement", scores ? Json(scores->baseline->top1_agreement) : Json()},
          {"warnings", report.warnings},
          {"matrices", matrices}};
}

}  // namespace bitsift::quantizer
