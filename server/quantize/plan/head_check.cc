#include "server/quantize/plan/head_check.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/quant/quantize.h"
#include "kernels/random.h"
#include "server/model/checks/divergence.h"

namespace bitsift::quantizer {
namespace {

constexpr int kMostTokens = 32;

absl::StatusOr<Matrix> LogitsOf(const HostModules& ends, const Matrix& residual, Workbench& bench) {
  ASSIGN_OR_RETURN(const DeviceModules uploaded, bench.Upload(ends));
  return bench.Logits(uploaded, residual);
}

}  // namespace

absl::StatusOr<double> HeadRoundingDivergence(const HostModel& model, QuantFormat format,
                                              Workbench& bench) {
  const model::ModelSpec& spec = model.spec();
  std::vector<int32_t> tokens(std::min(kMostTokens, bench.window()));
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = static_cast<int32_t>(RandomBits(0, i) % spec.vocabulary);
  ASSIGN_OR_RETURN(HostModules ends, model.ReadEnds());
  Window window = Embed(spec, ends, tokens);
  for (int index = 0; index < spec.layer_count(); ++index) {
    ASSIGN_OR_RETURN(const HostModules layer, model.ReadLayer(index));
    ASSIGN_OR_RETURN(const DeviceModules weights, bench.Upload(layer));
    bench.RunLayer(index, weights, window);
  }

  ASSIGN_OR_RETURN(const Matrix exact, LogitsOf(ends, window.residual, bench));
  QuantMatrix& head = ends[model::HeadMatrixIn(spec)].stacks[0][0];
  ASSIGN_OR_RETURN(head, Quantize(head, format, bench.pool()));
  ASSIGN_OR_RETURN(const Matrix rounded, LogitsOf(ends, window.residual, bench));
  RETURN_IF_ERROR(bench.status());
  const auto all_of = [](const Matrix& logits) { return std::span(logits.data(), logits.size()); };
  return model::DivergenceQuantile(all_of(exact), all_of(rounded), spec.vocabulary, 0.5);
}

}  // namespace bitsift::quantizer
