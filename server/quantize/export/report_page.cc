// One HTML file, with no script and nothing to fetch.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/html.h"
#include "server/quantize/export/report.h"

namespace bitsift::quantizer {
namespace {

constexpr const char* kPageStart = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Quantization report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #8883 }
th:first-child { text-align: left } tbody th { font-weight: normal }
.bar { width: 18rem; text-align: left; background: linear-gradient(#3b82f666, #3b82f666) no-repeat }
pre { overflow-x: auto }
</style>
<h1>Quantization report</h1>
)";

std::string Summary(const Report& report) {
  std::string html = "<table><thead><tr><th><th>Original<th>Quantized<tbody>\n";
  absl::StrAppendFormat(&html, "<tr><th>Weights, MiB<td>%.1f<td>%.1f\n",
                        report.original_bytes / 0x1p20, report.bytes / 0x1p20);
  absl::StrAppendFormat(&html, "<tr><th>Layers<td>%d<td>%d\n", report.original_layers,
                        report.layers.size());
  absl::StrAppendFormat(&html, "<tr><th>Bits a weight, in the layers<td><td>%.3f\n",
                        report.BitsPerWeight());
  if (const std::optional<eval::Evaluation>& scores = report.evaluation) {
    absl::StrAppendFormat(&html,
                          "<tr><th>Perplexity, on %d held-out tokens<td>%.3f<td>%.3f\n"
                          "<tr><th>KL divergence, nats a token<td><td>%.5f\n"
                          "<tr><th>Top-1 agreement<td><td>%.2f%%\n",
                          scores->tokens, scores->baseline->perplexity, scores->perplexity,
                          scores->baseline->kl, 100 * scores->baseline->top1_agreement);
  }
  html += "</table>\n";
  for (const std::string& warning : report.warnings)
    absl::StrAppend(&html, "<p><strong>Warning:</strong> ", EscapeHtml(warning), "\n");
  return html;
}

struct PageLine {
  std::string label;  // as HTML
  double bits = 0;
  double error = 0;
};

std::string BarTable(const char* heading, const std::vector<PageLine>& lines) {
  double most_bits = 1;
  double most_error = 1e-9;
  for (const PageLine& line : lines) {
    most_bits = std::max(most_bits, line.bits);
    most_error = std::max(most_error, line.error);
  }
  std::string html = absl::StrCat("<table><thead><tr><th>", heading,
                                  "<th>Bits a weight<th>Rounding error<tbody>\n");
  for (const PageLine& line : lines) {
    absl::StrAppendFormat(&html,
                          "<tr><th>%s<td class=bar style=\"background-size:%.1f%% 100%%\">%.2f"
                          "<td class=bar style=\"background-size:%.1f%% 100%%\">%.2f%%\n",
                          line.label, 100 * line.bits / most_bits, line.bits,
                          100 * line.error / most_error, 100 * line.error);
  }
  return html + "</table>\n";
}

std::vector<PageLine> LayerLines(const Report& report) {
  std::vector<PageLine> lines;
  for (const int layer : report.layers) {
    PageLine line{absl::StrCat(layer)};
    double weights = 0;
    for (const MatrixReport& matrix : report.matrices) {
      if (matrix.layer != layer) continue;
      line.bits += 8.0 * matrix.bytes;
      line.error += matrix.error * matrix.parameters;
      weights += matrix.parameters;
    }
    lines.push_back({line.label, line.bits / weights, line.error / weights});
  }
  return lines;
}

}  // namespace

std::string ReportAsPage(const Report& report, const Json& recipe) {
  std::vector<PageLine> matrices;
  matrices.reserve(report.matrices.size());
  for (const MatrixReport& matrix : report.matrices) {
    matrices.push_back({EscapeHtml(matrix.name + ": " + matrix.format),
                        8.0 * matrix.bytes / matrix.parameters, matrix.error});
  }
  return absl::StrCat(
      kPageStart, Summary(report),
      "<h2>By layer</h2>\n<p>The error is what rounding added to a matrix's outputs, as a share of "
      "their size. A layer's is the mean over its weights. Names and numbers are the original's.\n",
      BarTable("Layer", LayerLines(report)), "<h2>By matrix</h2>\n", BarTable("Matrix", matrices),
      "<h2>Recipe</h2>\n<pre>", EscapeHtml(recipe.dump(2)), "</pre>\n</html>\n");
}

}  // namespace bitsift::quantizer
