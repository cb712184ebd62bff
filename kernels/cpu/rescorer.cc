#include "kernels/cpu/rescorer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {
namespace {

// The upper plane often has the best few rows in the wrong order, so a few more panels than
// `top_k` give a higher threshold.
constexpr int kSparePanels = 3;

}  // namespace

void Rescorer::Reserve(const Limits& limits) {
  const int64_t panels = CeilDiv(limits.vocabulary, workers_.kernels.panel_rows);
  group_squares_.reserve(RoundUp(limits.columns, kBlockColumns) / kGroupQuantum);
  bounds_.reserve(panels);
  panels_.reserve(panels);
  rescored_.reserve(size_t{kMaxRescoredTopK + kSparePanels} * kMostPanelRows);
}

void Rescorer::Run(const RescoreOp& op) {
  const LinearWork work =
      products_.PrepareInputs(op.linear, std::array{TokenGroup{}}, /*keep_floats=*/true);
  for (int token = 0; token < op.linear.tokens; ++token) {
    BoundPanels(work, token);
    const int64_t panels = RescoreToken(work, token, TopKOf(op.requests[token].settings));
    *op.rows_read += panels * workers_.kernels.panel_rows;
  }
}

void Rescorer::BoundPanels(const LinearWork& work, int token) {
  const PanelMatrix& matrix = *work.matrices[0];
  const float* input = work.inputs[0].floats + token * work.blocks * kBlockColumns;
  const int64_t group_size = matrix.terms.format.group_size;
  group_squares_.assign(matrix.terms.groups, 0);
  for (int64_t first = 0; first < matrix.columns; first += group_size) {
    const float* end = input + std::min(first + group_size, matrix.columns);
    group_squares_[first / group_size] =
        std::inner_product(input + first, end, input + first, 0.0F);
  }

  const BoundWork bound_work{&matrix, group_squares_.data(), LogitsOf(work, token, 0).data(),
                             work.op->scale};
  bounds_.resize(matrix.panel_count);
  workers_.ForEach(matrix.panel_count, matrix.terms.groups, [&](int64_t panel, int /*thread*/) {
    bounds_[panel] = workers_.kernels.bound_panel(bound_work, panel);
  });
}

int64_t Rescorer::RescoreToken(const LinearWork& work, int token, int top_k) {
  panels_.resize(bounds_.size());
  std::iota(panels_.begin(), panels_.end(), 0);
  const auto leaders =
      std::span(panels_).first(std::min<size_t>(top_k + kSparePanels, panels_.size()));
  std::ranges::partial_sort(panels_, panels_.begin() + std::ssize(leaders), std::greater(),
                            [&](int32_t panel) { return bounds_[panel].best; });
  RescorePanels(work, token, leaders);

  // The k-th best logit of any rows is at most the k-th best of all.
  rescored_.clear();
  for (const int32_t panel : leaders) {
    for (const float logit : LogitsOf(work, token, panel))
      rescored_.push_back(std::isnan(logit) ? kInfinity : logit);
    bounds_[panel].reach = std::numeric_limits<float>::quiet_NaN();  // neither above nor below
  }
  rescored_.resize(std::max<size_t>(rescored_.size(), top_k), -kInfinity);
  std::ranges::nth_element(rescored_, rescored_.begin() + top_k - 1, std::greater());
  const float threshold = std::max(rescored_[top_k - 1], std::numeric_limits<float>::lowest());

  const int64_t leader_count = std::ssize(leaders);
  panels_.clear();
  for (int32_t panel = 0; panel < std::ssize(bounds_); ++panel) {
    if (bounds_[panel].reach >= threshold) panels_.push_back(panel);
    if (bounds_[panel].reach < threshold)
      std::ranges::fill(LogitsOf(work, token, panel), -kInfinity);
  }
  RescorePanels(work, token, panels_);
  return leader_count + std::ssize(panels_);
}

void Rescorer::RescorePanels(const LinearWork& work, int token, std::span<const int32_t> panels) {
  workers_.ForEach(std::ssize(panels), kFloatsWorthAThread, [&](int64_t i, int /*thread*/) {
    const std::span<float> logits = LogitsOf(work, token, panels[i]);
    std::array<float, kMostPanelRows> coarse;
    std::ranges::copy(logits, coarse.begin());
    workers_.kernels.multiply(work, {.panel = panels[i], .first_token = token, .tokens = 1});
    for (size_t row = 0; row < logits.size(); ++row) {
      if (coarse[row] == -kInfinity) logits[row] = -kInfinity;
    }
  });
}

std::span<float> Rescorer::LogitsOf(const LinearWork& work, int token, int64_t panel) const {
  const int64_t rows = workers_.kernels.panel_rows;
  float* logits = work.op->output + token * work.output_width;
  return {logits + panel * rows, logits + std::min((panel + 1) * rows, work.output_width)};
}

}  // namespace bitsift::cpu
