// A panel interleaves its rows, so a whole panel is the least that these operations can read.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "kernels/cpu/linear.h"
#include "kernels/cpu/panels.h"
#include "kernels/quant/dither.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<GroupSums> kGroupSums{{"the sums of a head's inputs"}};
constexpr ScratchArray<PanelBound> kBounds{{"the bounds of a head's logits"}};
constexpr ScratchArray<int32_t> kPanelList{{"a list of a head's panels"}};

// A scan often has the best few rows in the wrong order, so a few more panels than
// `top_k` give a higher threshold.
constexpr int kSparePanels = 3;

// This many tokens are bounded together, on one reading of the scales.
constexpr int kBoundedTokens = 8;

std::span<float> LogitsOf(const Device& device, const LinearWork& work, int token, int64_t panel) {
  const int64_t rows = device.kernels.panel_rows;
  float* logits = work.op->output + token * work.output_width;
  return {logits + panel * rows, logits + std::min((panel + 1) * rows, work.output_width)};
}

void SumGroups(const RescoreOp& op, const PanelMatrix& matrix, const float* input,
               std::span<GroupSums> groups) {
  const int64_t group_size = matrix.scale_layout.format.group_size;
  std::ranges::fill(groups, GroupSums{});
  for (int64_t first = 0; first < matrix.columns; first += group_size) {
    GroupSums sums{};
    for (int64_t i = first; i < std::min(first + group_size, matrix.columns); ++i) {
      sums.squares += input[i] * input[i];
      if (op.copy != nullptr) sums.dither += input[i] * DitherOf(i);
    }
    groups[first / group_size] = sums;
  }
}

// Returns [tokens][panels].
std::span<PanelBound> BoundPanels(Device& device, const RescoreOp& op, const LinearWork& work,
                                  int first_token, int tokens) {
  const PanelMatrix& matrix = PanelWeights::Of(op.scanned()).matrix();
  const int64_t group_count = matrix.scale_layout.groups;
  const std::span<PanelBound> bounds = device.scratch[kBounds].first(tokens * matrix.panel_count);
  std::array<BoundWork, kBoundedTokens> works;
  for (int t = 0; t < tokens; ++t) {
    const int token = first_token + t;
    const auto groups = device.scratch[kGroupSums].subspan(t * group_count, group_count);
    SumGroups(op, matrix, work.inputs[0].floats + token * work.blocks * kBlockColumns, groups);
    works[t] = {&matrix,         groups.data(),    LogitsOf(device, work, token, 0).data(),
                op.linear.scale, op.error_bound(), &bounds[t * matrix.panel_count]};
  }

  device.ForEach(matrix.panel_count, tokens * group_count, [&](int64_t panel, int /*thread*/) {
    device.kernels.bound_panel(works.data(), tokens, panel);
  });
  return bounds;
}

void RescorePanels(Device& device, const LinearWork& work, int token,
                   std::span<const int32_t> panels) {
  device.ForEach(std::ssize(panels), kFloatsWorthAThread, [&](int64_t i, int /*thread*/) {
    const std::span<float> logits = LogitsOf(device, work, token, panels[i]);
    std::array<float, kMostPanelRows> coarse;
    std::ranges::copy(logits, coarse.begin());
    device.kernels.multiply(work, {.panel = panels[i], .first_token = token, .tokens = 1});
    for (size_t row = 0; row < logits.size(); ++row) {
      if (coarse[row] == -kInfinity) logits[row] = -kInfinity;
    }
  });
}

// Rescores the leading panels, takes a threshold from their logits, and then rescores every other
// panel whose bound reaches the threshold. Returns how many panels it read.
int64_t RescoreToken(Device& device, const RescoreOp& op, const LinearWork& work, int token,
                     std::span<PanelBound> bounds) {
  const int top_k = TopKOf(op.requests[token].settings);
  DCHECK(top_k >= 1 && top_k <= kMaxRescoredTopK);
  const std::span<int32_t> panels = device.scratch[kPanelList].first(bounds.size());
  std::iota(panels.begin(), panels.end(), 0);
  const auto leaders = panels.first(std::min<size_t>(top_k + kSparePanels, panels.size()));
  std::ranges::partial_sort(panels, panels.begin() + std::ssize(leaders), std::greater(),
                            [&](int32_t panel) { return bounds[panel].best; });
  RescorePanels(device, work, token, leaders);

  // The k-th best logit of any rows is at most the k-th best of all.
  std::array<float, size_t{kMaxRescoredTopK + kSparePanels} * kMostPanelRows> rescored;
  int count = 0;
  for (const int32_t panel : leaders) {
    for (const float logit : LogitsOf(device, work, token, panel))
      rescored[count++] = std::isnan(logit) ? kInfinity : logit;
    bounds[panel].reach = std::numeric_limits<float>::quiet_NaN();  // neither above nor below
  }
  while (count < top_k) rescored[count++] = -kInfinity;
  std::nth_element(rescored.begin(), rescored.begin() + top_k - 1, rescored.begin() + count,
                   std::greater());
  const float threshold = std::max(rescored[top_k - 1], std::numeric_limits<float>::lowest());

  int64_t contenders = 0;
  for (int32_t panel = 0; panel < std::ssize(bounds); ++panel) {
    if (bounds[panel].reach >= threshold) panels[contenders++] = panel;
    if (bounds[panel].reach < threshold)
      std::ranges::fill(LogitsOf(device, work, token, panel), -kInfinity);
  }
  RescorePanels(device, work, token, panels.first(contenders));
  return std::ssize(leaders) + contenders;
}

}  // namespace

template <>
void Plan(const Device& device, const ChosenRowsOp& op, ScratchSizes& sizes) {
  PlanGemm(device, op.linear, sizes);
}

// The first chosen row of a panel multiplies the panel, and erases the panel's other outputs and
// all outputs since the last panel that was multiplied.
template <>
void Run(Device& device, const ChosenRowsOp& op) {
  const LinearWork work = PrepareInputs(device, op.linear, std::array{TokenGroup{}});
  const int64_t width = work.output_width;
  const int64_t panel_rows = device.kernels.panel_rows;
  // One more item for each token erases the outputs after its last panel.
  const int64_t items = op.most_rows + 1;
  device.ForEach(op.linear.tokens * items, kFloatsWorthAThread, [&](int64_t index, int /*thread*/) {
    const auto [token, item] = std::div(index, items);
    const std::span<const int32_t> rows(op.rows + op.starts[token], op.rows + op.starts[token + 1]);
    if (item > std::ssize(rows)) return;
    const auto panel_end = [&](int64_t i) {
      return std::min(width, RoundUp(rows[i] + 1, panel_rows));
    };
    float* output = op.linear.output + token * width;
    int64_t done = item > 0 ? panel_end(item - 1) : 0;
    if (item == std::ssize(rows)) return std::fill(output + done, output + width, -kInfinity);
    if (rows[item] < done) return;

    device.kernels.multiply(work, {.panel = rows[item] / panel_rows,
                                   .first_token = static_cast<int>(token),
                                   .tokens = 1,
                                   .coarse_tokens = token < op.linear.coarse_tokens ? 1 : 0});
    const int64_t end = panel_end(item);
    for (int64_t i = item; i < std::ssize(rows) && rows[i] < end; done = rows[i++] + 1) {
      std::fill(output + done, output + rows[i], -kInfinity);
    }
    std::fill(output + done, output + end, -kInfinity);
  });
}

template <>
void Plan(const Device& device, const RescoreOp& op, ScratchSizes& sizes) {
  PlanGemm(device, op.linear, sizes);
  const int64_t panels = CeilDiv(op.linear.total_rows(), device.kernels.panel_rows);
  const int tokens = std::min(op.linear.tokens, kBoundedTokens);
  sizes.Need(kGroupSums, tokens * RoundUp(op.linear.columns(), kBlockColumns) / kGroupQuantum);
  sizes.Need(kBounds, tokens * panels);
  sizes.Need(kPanelList, panels);
}

template <>
void Run(Device& device, const RescoreOp& op) {
  const LinearWork work =
      PrepareInputs(device, op.linear, std::array{TokenGroup{}}, /*keep_floats=*/true);
  const int64_t panels = work.matrices[0]->panel_count;
  for (int first = 0; first < op.linear.tokens; first += kBoundedTokens) {
    const int tokens = std::min(kBoundedTokens, op.linear.tokens - first);
    const std::span<PanelBound> bounds = BoundPanels(device, op, work, first, tokens);
    for (int t = 0; t < tokens; ++t) {
      *op.rows_read +=
          RescoreToken(device, op, work, first + t, bounds.subspan(t * panels, panels)) *
          device.kernels.panel_rows;
    }
  }
}

}  // namespace bitsift::cpu
