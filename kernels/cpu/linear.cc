#include "kernels/cpu/linear.h"

#include <algorithm>

#include "base/idle_prefetch.h"
#include "kernels/cpu/panels.h"

namespace bitsift::cpu {
namespace {

constexpr ScratchArray<float> kFloatInputs{{"a GEMM's inputs"}};
constexpr ScratchArray<InputBlock> kIntegerInputs{{"a GEMM's rounded inputs"}};
constexpr ScratchArray<InputBlock> kRemainders{{"the remainders of a GEMM's inputs"}};
constexpr ScratchArray<uint32_t> kOutlierBlocks{{"the list of a GEMM's outliers"}};
constexpr ScratchArray<LinearTile> kPasses{{"a GEMM's passes"}};

// The room that one token's input takes.
int64_t PaddedBlocks(int64_t columns) {
  return RoundUp(CeilDiv(columns, kBlockColumns), kRunBlocks);
}

// `copies` is the number of input maps among the matrices. Pages that no GEMM touches take no
// memory, so there is room for floats and for 16 bits whatever the codec.
void PlanInputs(const Device& device, int64_t tokens, int64_t columns, int copies,
                ScratchSizes& sizes) {
  constexpr int64_t kMostRoundings = 2;
  const int64_t blocks = copies * tokens * PaddedBlocks(columns);
  device.NeedRows(columns, sizes);
  sizes.Need(kFloatInputs, blocks * kBlockColumns);
  sizes.Need(kIntegerInputs, kMostRoundings * blocks);
  sizes.Need(kRemainders, kMostRoundings * blocks);
  sizes.Need(kOutlierBlocks, kMostRoundings * blocks / kRunBlocks);
}

const PanelMatrix& MatrixOf(const LinearOp& op, size_t index) {
  return PanelWeights::Of(op.weights[index]).matrix();
}

// The threads share the panels of one matrix after another. A gated pair counts once.
int64_t CountPanels(const LinearOp& op) {
  int64_t panels = 0;
  for (size_t i = 0; i < (op.gated ? 1 : op.weights.size()); ++i)
    panels += MatrixOf(op, i).panel_count;
  return panels;
}

// Points the tile at one of those panels.
LinearTile AtPanel(const LinearOp& op, int64_t panel, LinearTile tile = {}) {
  for (tile.panel = panel; tile.panel >= MatrixOf(op, tile.matrix).panel_count; ++tile.matrix) {
    tile.panel -= MatrixOf(op, tile.matrix).panel_count;
    tile.first_row += MatrixOf(op, tile.matrix).rows;
  }
  return tile;
}

// The codes and scales with which a thread will start on a GEMM of few tokens.
IdlePrefetch FirstReads(const LinearOp& op, int thread, int threads) {
  // Smaller steps leave memory idle between spins. All the steps together fit any L2 cache.
  constexpr int kStepBytes = 1024;
  constexpr int kSteps = 128;
  const int64_t panels = CountPanels(op);
  const LinearTile tile = AtPanel(op, std::min(CeilDiv(panels * thread, threads), panels - 1));
  const size_t matrices = op.gated ? 2 : 1;
  IdlePrefetch reads{.steps = kSteps};
  for (size_t i = 0; i < matrices; ++i) {
    const PanelMatrix& matrix = MatrixOf(op, tile.matrix + i);
    const int64_t pack_bytes = matrix.scale_layout.pack_bytes;
    const int step = kStepBytes / matrices;
    reads.streams[2 * i] = {matrix.panels + tile.panel * matrix.panel_bytes, step};
    reads.streams[2 * i + 1] = {matrix.scale_packs + tile.panel * pack_bytes,
                                static_cast<int>(step * pack_bytes / matrix.panel_bytes)};
  }
  return reads;
}

}  // namespace

void PlanGemm(const Device& device, const LinearOp& op, ScratchSizes& sizes) {
  PlanInputs(device, op.tokens, op.columns(), kMaxFusedMatrices, sizes);
  sizes.Need(kPasses, CeilDiv(op.tokens, kTokensPerPass));
}

void PlanGroupedGemm(const Device& device, int64_t tokens, int64_t columns, int groups,
                     ScratchSizes& sizes) {
  PlanInputs(device, tokens, columns, 1, sizes);
  sizes.Need(kPasses, tokens / kTokensPerPass + groups);
}

LinearWork PrepareInputs(Device& device, const LinearOp& op, std::span<const TokenGroup> groups,
                         bool keep_floats) {
  LinearWork work{.op = &op,
                  .multiply_integers = device.kernels.multiply_integers,
                  .output_width = op.output_width(),
                  .blocks = CeilDiv(op.columns(), kBlockColumns)};
  DCHECK(op.input_bits == 8 || op.input_bits == 16);
  const int64_t roundings = op.input_bits / 8;  // of a token, in the integer inputs
  // A matrix's leader is the first matrix with the same input maps, and the two share their inputs.
  std::array<size_t, kMaxFusedMatrices> leaders{};
  for (size_t i = 0; i < op.weights.size(); ++i) {
    const auto& maps = op.weights[i]->input_maps();
    // Stacks in one GEMM always have equal maps, which would take long to compare.
    while (leaders[i] < i && op.weights[i]->slices() == 1 &&
           op.weights[leaders[i]]->input_maps() != maps)
      ++leaders[i];
    work.matrices[i] = &MatrixOf(op, i);
    const bool in_integers = MultipliesInIntegers(work.matrices[i]->codec);
    const int64_t first_block = leaders[i] * op.tokens * PaddedBlocks(op.columns());
    PreparedInputs& inputs = work.inputs[leaders[i]];
    if (in_integers) {
      const int64_t first = roundings * first_block;
      inputs.integers = {
          device.scratch[kIntegerInputs].data() + first, device.scratch[kRemainders].data() + first,
          device.scratch[kOutlierBlocks].data() + first / kRunBlocks, roundings * op.tokens};
      inputs.split = roundings > 1;
    }
    if (keep_floats || !in_integers || !maps.empty())
      inputs.floats = device.scratch[kFloatInputs].data() + first_block * kBlockColumns;
  }
  for (size_t i = 0; i < op.weights.size(); ++i) work.inputs[i] = work.inputs[leaders[i]];

  device.ForEach(op.tokens, op.columns(), [&](int64_t token, int thread) {
    for (size_t i = 0; i < op.weights.size(); ++i) {
      if (leaders[i] != i) continue;
      InputWork input{.op = &op, .token = static_cast<int>(token), .prepared = work.inputs[i]};
      if (const auto& maps = op.weights[i]->input_maps(); !maps.empty()) {
        const auto after = std::ranges::upper_bound(groups, token, {}, &TokenGroup::first_token);
        const InputMap& map = maps[std::prev(after)->slice];
        if (!map.order.empty()) input.order = map.order.data();
        if (!map.scales.empty()) input.scales = map.scales.data();
      }
      device.kernels.prepare_input(input, op.columns(), device.Row(thread));
    }
  });
  return work;
}

void Gemm(Device& device, const LinearOp& op, std::span<const TokenGroup> groups) {
  const LinearWork work = PrepareInputs(device, op, groups);
  const std::span<LinearTile> passes = device.scratch[kPasses];
  int64_t pass_count = 0;
  for (const TokenGroup& group : groups) {
    for (int done = 0; done < group.tokens; done += kTokensPerPass) {
      const int tokens = std::min(kTokensPerPass, group.tokens - done);
      passes[pass_count++] = {.first_token = group.first_token + done,
                              .tokens = tokens,
                              .coarse_tokens = std::clamp(group.coarse_tokens - done, 0, tokens),
                              .slice = group.slice};
    }
  }

  const int64_t panels = CountPanels(op);
  const LinearOp* next = device.next_gemm;
  device.pool.ParallelFor(pass_count * panels, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t i = begin; i < end; ++i)
      device.kernels.multiply(work, AtPanel(op, i % panels, passes[i / panels]));
    if (next != nullptr && next->tokens <= kTokensPerPass)
      idle_prefetch = FirstReads(*next, thread, device.pool.threads());
  });
}

template <>
void Plan(const Device& device, const LinearOp& op, ScratchSizes& sizes) {
  PlanGemm(device, op, sizes);
}

template <>
void Run(Device& device, const LinearOp& op) {
  Gemm(device, op, std::array{TokenGroup{.tokens = op.tokens, .coarse_tokens = op.coarse_tokens}});
}

}  // namespace bitsift::cpu
