// The check of routing, against the reference back end.

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift::gpu {
namespace {

struct TokenRoutes {
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

// For an operation of one token, whose arrays are the host's.
TokenRoutes RouteOnHost(Backend& reference, RouteOp op) {
  TokenRoutes routes{std::vector<int32_t>(op.routes.choices),
                     std::vector<float>(op.routes.choices)};
  op.routes = {op.routes.choices, routes.experts.data(), routes.weights.data()};
  reference.Run(op);
  return routes;
}

// Rounding decides between scores that are nearly equal, on each device in its own way. So where
// the two differ, the reference chooses again, with the bias moved a few roundings towards the
// GPU's choices and their order.
TokenRoutes ExpectedRoutes(Backend& reference, RouteOp op, std::span<const int32_t> actual) {
  TokenRoutes routes = RouteOnHost(reference, op);
  const bool by_logits = op.bias == nullptr && op.groups == 1;
  if (by_logits || std::ranges::equal(routes.experts, actual)) return routes;
  std::vector<float> bias(op.experts);
  if (op.bias != nullptr) std::copy_n(op.bias, op.experts, bias.begin());
  float largest = 0;
  for (const int32_t expert : routes.experts) largest = std::max(largest, std::abs(bias[expert]));
  const float nudge = 0x1p-20F * (1 + largest);
  for (const int32_t expert : routes.experts) bias[expert] -= nudge;
  for (int i = 0; i < std::ssize(actual); ++i) {
    if (actual[i] >= 0 && actual[i] < op.experts)
      bias[actual[i]] += 2 * nudge * static_cast<float>(actual.size() - i);
  }
  op.bias = bias.data();
  return RouteOnHost(reference, op);
}

absl::Status CompareRoutes(const TokenRoutes& expected, const int32_t* experts,
                           const float* weights, int64_t token) {
  double peak = 0;
  for (const float weight : expected.weights) peak = std::max<double>(peak, std::abs(weight));
  for (int i = 0; i < std::ssize(expected.experts); ++i) {
    const Expected expert{static_cast<double>(expected.experts[i])};
    const Expected weight{expected.weights[i], 0x1p-10 * peak};
    RETURN_IF_ERROR(expert.Check(static_cast<float>(experts[i]), token, i));
    RETURN_IF_ERROR(weight.Check(weights[i], token, i));
  }
  return absl::OkStatus();
}

}  // namespace

std::string KindOf(const DeviceUnderTest& /*subject*/, const RouteOp& op) {
  return absl::StrFormat(
      "routing to %d of %d experts in %d of %d groups, by the %s of rows of %d%s%s%s",
      op.routes.choices, op.experts, op.chosen_groups, op.groups,
      op.scoring == Scoring::kSigmoid ? "sigmoid" : "softmax", op.experts + op.extra_width,
      op.bias != nullptr ? ", with a bias" : "", op.renormalize ? ", renormalized" : "",
      op.factors != nullptr ? ", with factors" : "");
}

absl::Status RunChecked(const DeviceUnderTest& subject, const RouteOp& op) {
  Backend& backend = subject.backend;
  const int64_t choices = op.routes.choices;
  const int64_t width = op.experts + op.extra_width;
  backend.Run(op);
  ASSIGN_OR_RETURN(const auto logits, CopyToHost(backend, op.logits, op.tokens * width));
  ASSIGN_OR_RETURN(const auto bias, CopyToHost(backend, op.bias, op.experts));
  ASSIGN_OR_RETURN(const auto factors, CopyToHost(backend, op.factors, op.experts));
  ASSIGN_OR_RETURN(const auto experts, CopyToHost(backend, op.routes.experts, op.tokens * choices));
  ASSIGN_OR_RETURN(const auto weights, CopyToHost(backend, op.routes.weights, op.tokens * choices));

  const auto reference = CreateReferenceBackend();
  RouteOp on_host = op;
  on_host.tokens = 1;
  if (op.bias != nullptr) on_host.bias = bias.data();
  if (op.factors != nullptr) on_host.factors = factors.data();
  for (int64_t token = 0; token < op.tokens; ++token) {
    const std::span row = std::span(logits).subspan(token * width, op.experts);
    // NaNs have no order, and say nothing about the device.
    if (!std::ranges::all_of(row, [](float logit) { return std::isfinite(logit); })) continue;
    on_host.logits = row.data();
    const std::span chosen = std::span(experts).subspan(token * choices, choices);
    RETURN_IF_ERROR(CompareRoutes(ExpectedRoutes(*reference, on_host, chosen), chosen.data(),
                                  &weights[token * choices], token));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
