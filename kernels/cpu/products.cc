#include "kernels/cpu/products.h"

#include <algorithm>

#include "kernels/cpu/panels.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {
namespace {

// The room that one token's input takes.
int64_t PaddedBlocks(int64_t columns) {
  return RoundUp(CeilDiv(columns, kBlockColumns), kRunBlocks);
}

}  // namespace

absl::StatusOr<int64_t> Products::Reserve(const Limits& limits) {
  parts_ = limits.input_bits > 8 ? 2 : 1;
  const int64_t routed = int64_t{limits.tokens} * limits.expert_choices;
  // Each matrix of a product may have its own input map. Memory that none needs is never touched.
  const int64_t blocks =
      std::max(kMaxFusedMatrices * (limits.tokens * PaddedBlocks(limits.columns)),
               routed * PaddedBlocks(std::max(limits.expert_inputs, limits.expert_size)));
  const int64_t float_bytes = blocks * kBlockColumns * sizeof(float);
  const int64_t integer_bytes = parts_ * blocks * sizeof(InputBlock);
  ASSIGN_OR_RETURN(float_inputs_, AllocateHostPages(float_bytes));
  ASSIGN_OR_RETURN(integer_inputs_, AllocateHostPages(integer_bytes));
  const int64_t outlier_bytes = parts_ * blocks / kRunBlocks * sizeof(uint32_t);
  ASSIGN_OR_RETURN(remainders_, AllocateHostPages(integer_bytes));
  ASSIGN_OR_RETURN(outlier_blocks_, AllocateHostPages(outlier_bytes));
  passes_.reserve(CeilDiv(std::max<int64_t>(limits.tokens, routed), kTokensPerPass) +
                  limits.experts);
  return float_bytes + 2 * integer_bytes + outlier_bytes;
}

LinearWork Products::PrepareInputs(const LinearOp& op, std::span<const TokenGroup> groups,
                                   bool keep_floats) {
  LinearWork work{
      .op = &op, .output_width = op.output_width(), .blocks = CeilDiv(op.columns(), kBlockColumns)};
  // The first matrix with each one's input maps. Its inputs serve them all.
  std::array<size_t, kMaxFusedMatrices> leaders{};
  for (size_t i = 0; i < op.weights.size(); ++i) {
    const auto& maps = op.weights[i]->input_maps();
    // Stacks in one product always have equal maps, which would take long to compare.
    while (leaders[i] < i && op.weights[i]->slices() == 1 &&
           op.weights[leaders[i]]->input_maps() != maps)
      ++leaders[i];
    work.matrices[i] = &PanelWeights::Of(op.weights[i]).matrix();
    const bool in_integers = MultipliesInIntegers(work.matrices[i]->codec);
    const int64_t first_block = leaders[i] * op.tokens * PaddedBlocks(op.columns());
    PreparedInputs& inputs = work.inputs[leaders[i]];
    if (in_integers) {
      const int64_t first = parts_ * first_block;
      inputs.integers = {As<InputBlock>(integer_inputs_) + first,
                         As<InputBlock>(remainders_) + first,
                         As<uint32_t>(outlier_blocks_) + first / kRunBlocks, parts_ * op.tokens};
      inputs.split = parts_ > 1;
    }
    if (keep_floats || !in_integers || !maps.empty())
      inputs.floats = As<float>(float_inputs_) + first_block * kBlockColumns;
  }
  for (size_t i = 0; i < op.weights.size(); ++i) work.inputs[i] = work.inputs[leaders[i]];

  workers_.ForEach(op.tokens, op.columns(), [&](int64_t token, int thread) {
    for (size_t i = 0; i < op.weights.size(); ++i) {
      if (leaders[i] != i) continue;
      InputWork input{.op = &op, .token = static_cast<int>(token), .prepared = work.inputs[i]};
      if (const auto& maps = op.weights[i]->input_maps(); !maps.empty()) {
        const auto after = std::ranges::upper_bound(groups, token, {}, &TokenGroup::first_token);
        const InputMap& map = maps[std::prev(after)->slice];
        if (!map.order.empty()) input.order = map.order.data();
        if (!map.scales.empty()) input.scales = map.scales.data();
      }
      workers_.kernels.prepare_input(input, op.columns(), workers_.Row(thread));
    }
  });
  return work;
}

void Products::Linear(const LinearOp& op, std::span<const TokenGroup> groups) {
  const LinearWork work = PrepareInputs(op, groups);
  passes_.clear();
  for (const TokenGroup& group : groups) {
    for (int done = 0; done < group.tokens; done += kTokensPerPass) {
      const int tokens = std::min(kTokensPerPass, group.tokens - done);
      passes_.push_back({.first_token = group.first_token + done,
                         .tokens = tokens,
                         .coarse_tokens = std::clamp(group.coarse_tokens - done, 0, tokens),
                         .slice = group.slice});
    }
  }
  int64_t panels = 0;
  for (size_t i = 0; i < (op.gated ? 1 : op.weights.size()); ++i)
    panels += work.matrices[i]->panel_count;

  workers_.ForEach(std::ssize(passes_) * panels, kFloatsWorthAThread,
                   [&](int64_t index, int /*thread*/) {
                     LinearTile tile = passes_[index / panels];
                     for (tile.panel = index % panels;
                          tile.panel >= work.matrices[tile.matrix]->panel_count; ++tile.matrix) {
                       tile.panel -= work.matrices[tile.matrix]->panel_count;
                       tile.first_row += work.matrices[tile.matrix]->rows;
                     }
                     workers_.kernels.multiply(work, tile);
                   });
}

// Rows are interleaved, so a panel is the least that can be read. The first chosen row of a panel
// multiplies it, and erases its other outputs and those since the panel before.
void Products::ChosenRows(const ChosenRowsOp& op) {
  const LinearWork work = PrepareInputs(op.linear, std::array{TokenGroup{}});
  const int64_t width = work.output_width;
  const int64_t panel_rows = workers_.kernels.panel_rows;
  // One more item for each token erases the outputs after its last panel.
  const int64_t items = op.most_rows + 1;
  workers_.ForEach(
      op.linear.tokens * items, kFloatsWorthAThread, [&](int64_t index, int /*thread*/) {
        const auto [token, item] = std::div(index, items);
        const std::span<const int32_t> rows(op.rows + op.starts[token],
                                            op.rows + op.starts[token + 1]);
        if (item > std::ssize(rows)) return;
        const auto panel_end = [&](int64_t i) {
          return std::min(width, RoundUp(rows[i] + 1, panel_rows));
        };
        float* output = op.linear.output + token * width;
        int64_t done = item > 0 ? panel_end(item - 1) : 0;
        if (item == std::ssize(rows)) return std::fill(output + done, output + width, -kInfinity);
        if (rows[item] < done) return;

        workers_.kernels.multiply(work, {.panel = rows[item] / panel_rows,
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

}  // namespace bitsift::cpu
