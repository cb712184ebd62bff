// Cuts a LinearOp into GEMMs of one format and precision, and gives each to a kernel.

#include "kernels/cuda/linear/linear.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/runtime/cublas_lt.h"

namespace bitsift::gpu {
namespace {

constexpr ScratchArray<std::byte> kOperandValues{{"a GEMM's inputs"}};
constexpr ScratchArray<float> kOperandScales{{"the scales of a GEMM's inputs"}};
constexpr ScratchArray<float> kSplitSums{{"split-K's partial sums"}};
constexpr ScratchArray<unsigned> kSplitArrivals{{"split-K's counters", true}};
constexpr ScratchArray<unsigned> kLatchCounters{{"a GEMM's counters", true}};
constexpr ScratchArray<float> kUpOutputs{{"the outputs of a gate's partner"}};
constexpr ScratchArray<std::byte> kSliceWeights{{"dequantized weights"}};
constexpr ScratchArray<float> kSliceSums{{"cuBLASLt's outputs"}};
constexpr ScratchArray<std::byte> kCublasWorkspace{{"cuBLASLt's workspace"}};

// A gate's partner of another format is worked out first, for a few tokens at a time.
// This is the room for its outputs, which is at least one token's.
int64_t UpFloats(const LinearOp& op) {
  constexpr int64_t kMostTokens = 64;
  constexpr int64_t kMostFloats = 1 << 20;
  const int64_t width = op.total_rows() / 2;
  return std::max(width, std::min(std::min<int64_t>(op.tokens, kMostTokens) * width, kMostFloats));
}

// The leading matrices that have the same format and input map, and so share operands.
MatrixList LeadingAlike(std::span<const Weights* const> weights) {
  const auto differs = [&](const Weights* other) {
    if (other == weights[0]) return false;
    return PackedWeights::FormatOf(other) != PackedWeights::FormatOf(weights[0]) ||
           other->input_maps() != weights[0]->input_maps();
  };
  return weights.first(std::ranges::find_if(weights, differs) - weights.begin());
}

// The operation for `count` of its tokens, from `first`.
LinearOp TokensOf(LinearOp op, int64_t first, int count) {
  op.tokens = count;
  op.coarse_tokens = std::clamp<int>(op.coarse_tokens - first, 0, count);
  op.output += first * op.output_width();
  if (op.input_rows != nullptr) {
    op.input_rows += first;
  } else {
    op.input += first * op.columns();
  }
  return op;
}

// For matrices of one format. All the tokens count as coarse, if any is.
Gemm Describe(const Device& device, const LinearOp& op, int64_t output_stride) {
  Gemm gemm{
      .format = PackedWeights::FormatOf(op.weights[0]),
      .precision = op.coarse_tokens > 0 ? Precision::kCoarse : Precision::kFull,
      .tokens = op.tokens,
      .inputs = {op.input, op.input_rows, static_cast<int>(op.columns()), op.norm},
      .operands = {device.scratch[kOperandValues].data(), device.scratch[kOperandScales].data()},
      .bias = op.bias,
      .activation = op.activation,
      .gated = op.gated,
      .accumulate = op.accumulate,
      .scale = op.scale,
      .output = op.output,
      .output_stride = output_stride};
  int strips = 0;
  for (const Weights* weights : op.weights) {
    gemm.matrices[gemm.matrix_count++] = PackedWeights::Of(weights);
    strips += PackedWeights::Of(weights).strips;
  }
  gemm.pairs = CeilDiv(strips, 2);
  return gemm;
}

GemmCase CaseOf(const Gemm& gemm) {
  return {{gemm.format, int64_t{gemm.pairs} * kPairRows, gemm.inputs.columns, gemm.tokens},
          gemm.precision == Precision::kCoarse && gemm.format.codec == Codec::kInt4Plus4};
}

template <int Count>
void ForEachBuildUnit(const auto& launch) {
  if constexpr (Count > 1) ForEachBuildUnit<Count - 1>(launch);
  launch.template operator()<Count - 1>();
}

// The pairs of strips that cuBLASLt is given at once. Their dequantized weights take at most
// `slice_bytes`, and so do their sums, unless a single pair needs more.
int SlicePairs(const Device& device, const Gemm& gemm) {
  const int64_t row_bytes = std::max<int64_t>(
      int64_t{gemm.tiles()} * TileOperandBytes(gemm.choice.type), gemm.tokens * sizeof(float));
  const int64_t most_pairs = std::max<int64_t>(device.slice_bytes / row_bytes / kPairRows, 1);
  // Slices of one size, so that the last is not too small to fill the device.
  return CeilDiv(gemm.pairs, CeilDiv(gemm.pairs, most_pairs));
}

CublasGemm::Type CublasTypeOf(const Gemm& gemm) {
  using Type = CublasGemm::Type;
  if (gemm.choice.type == GemmType::k16Bit)
    return MultipliesInBf16(gemm.format.codec) ? Type::kBf16 : Type::kF16;
  return gemm.choice.type == GemmType::kInt8 ? Type::kInt8 : Type::kFp8;
}

CublasGemm CublasGemmOf(const Device& device, const Gemm& gemm, int pairs) {
  return {.tokens = gemm.tokens,
          .rows = int64_t{pairs} * kPairRows,
          .columns = int64_t{gemm.tiles()} * kTileColumns,
          .type = CublasTypeOf(gemm),
          .weights = device.scratch[kSliceWeights].data(),
          .operands = gemm.operands.values,
          .sums = device.scratch[kSliceSums].data(),
          .workspace = device.scratch[kCublasWorkspace].data()};
}

// Asked before the first slice, as a slice that has been added to the output cannot be taken back.
bool CanMultiplyInSlices(const Device& device, const Gemm& gemm) {
  const int pairs = SlicePairs(device, gemm);
  const int last_pairs = (gemm.pairs - 1) % pairs + 1;
  return device.cublas->CanMultiply(CublasGemmOf(device, gemm, pairs)) &&
         device.cublas->CanMultiply(CublasGemmOf(device, gemm, last_pairs));
}

// Dequantize + cuBLASLt.
absl::Status MultiplyInSlices(const Device& device, const Gemm& gemm) {
  const Queue& queue = device.queue;
  LaunchPrepareOperands(queue, gemm);
  const int even_pairs = SlicePairs(device, gemm);
  CublasSlice slice{.weights = device.scratch[kSliceWeights].data(),
                    .sums = device.scratch[kSliceSums].data()};
  for (; slice.first_pair < gemm.pairs; slice.first_pair += even_pairs) {
    slice.pairs = std::min(even_pairs, gemm.pairs - slice.first_pair);
    LaunchDequantizeSlice(queue, gemm, slice);
    RETURN_IF_ERROR(device.cublas->Multiply(queue.stream, CublasGemmOf(device, gemm, slice.pairs)));
    LaunchCublasEpilogue(queue, gemm, slice);
  }
  return absl::OkStatus();
}

absl::Status Multiply(const Device& device, Gemm gemm) {
  if (gemm.choice.kernel == GemmKernel::kCublas) {
    if (CanMultiplyInSlices(device, gemm)) return MultiplyInSlices(device, gemm);
    Queue without_cublas = device.queue;
    without_cublas.uses.cublaslt = false;
    gemm.choice = BuiltInChoice(without_cublas, CaseOf(gemm).shape);
  }
  LaunchFused(device, gemm);
  return absl::OkStatus();
}

// Cuts an operation into GEMMs of one format and precision, and visits them in the order in which
// they must run.
class GemmCutter {
 public:
  GemmCutter(const Device& device, absl::FunctionRef<void(const Gemm&)> visit)
      : device_(device), visit_(visit) {}

  void Cut(const LinearOp& op) const {
    const Queue& queue = device_.queue;
    const auto has_planes = [](const Weights* matrix) {
      return matrix->format().codec == Codec::kInt4Plus4;
    };
    const int coarse = std::ranges::any_of(op.weights, has_planes) ? op.coarse_tokens : 0;
    // Batch invariance: with one block of tokens in a launch, split-K depends on the matrix alone.
    const int most =
        queue.options.deterministic ? ChoosePassKernel(queue, op.tokens).block_tokens : op.tokens;
    for (int first = 0, count = 0; first < op.tokens; first += count) {
      count = std::min(most, (first < coarse ? coarse : op.tokens) - first);
      CutOnePrecision(TokensOf(op, first, count));
    }
  }

 private:
  void CutOnePrecision(const LinearOp& op) const {
    if (LeadingAlike(op.weights) == op.weights) return Visit(op, op.output_width());
    return op.gated ? CutMixedGate(op) : CutSideBySide(op);
  }

  void CutSideBySide(const LinearOp& op) const {
    LinearOp part = op;
    for (std::span<const Weights* const> rest = op.weights; !rest.empty();
         rest = rest.subspan(part.weights.size())) {
      part.weights = LeadingAlike(rest);
      Visit(part, op.output_width());
      part.output += part.output_width();
      if (part.bias != nullptr) part.bias += part.output_width();
    }
  }

  void CutMixedGate(const LinearOp& op) const {
    float* const ups = device_.scratch[kUpOutputs].data();
    const int64_t width = op.output_width();
    const int64_t chunk = UpFloats(op) / width;
    for (int64_t first = 0; first < op.tokens; first += chunk) {
      LinearOp gate = TokensOf(op, first, std::min(chunk, op.tokens - first));
      gate.gated = false;
      gate.weights = {op.weights[0]};

      LinearOp partner = gate;
      partner.weights = {op.weights[1]};
      if (op.bias != nullptr) partner.bias += width;
      partner.activation = Activation::kNone;
      partner.accumulate = false;
      partner.output = ups;
      partner.scale = 1;
      Visit(partner, width);
      Visit(gate, width, ups);
    }
  }

  void Visit(const LinearOp& op, int64_t output_stride, const float* ups = nullptr) const {
    Gemm gemm = Describe(device_, op, output_stride);
    gemm.choice = device_.plan.Choose(device_.queue, CaseOf(gemm));
    gemm.ups = ups;
    visit_(gemm);
  }

  const Device& device_;
  absl::FunctionRef<void(const Gemm&)> visit_;
};

void ForEachGemm(const Device& device, const LinearOp& op,
                 absl::FunctionRef<void(const Gemm&)> visit) {
  GemmCutter(device, visit).Cut(op);
}

}  // namespace

void PlanFusedGemm(const Queue& queue, int64_t tokens, int64_t columns, ScratchSizes& sizes) {
  sizes.Need(kOperandValues, 2 * RoundUp(tokens, kSwizzleTokens) *
                                 RoundUp(columns, int64_t{kHopperStepTiles} * kTileColumns));
  sizes.Need(kOperandScales, tokens);
  sizes.Need(kSplitSums, SplitKFloats(queue, tokens));
  sizes.Need(kSplitArrivals, int64_t{2} * queue.multiprocessors);
  sizes.Need(kLatchCounters, kLatchCounts);
}

std::vector<GemmCase> CasesOf(const Device& device, const LinearOp& op) {
  std::vector<GemmCase> cases;
  ForEachGemm(device, op, [&](const Gemm& gemm) { cases.push_back(CaseOf(gemm)); });
  return cases;
}

std::optional<Gemm> AsOneGemm(const Device& device, const LinearOp& op) {
  std::optional<Gemm> only;
  int count = 0;
  ForEachGemm(device, op, [&](const Gemm& gemm) {
    only = gemm;
    ++count;
  });
  return count == 1 ? only : std::nullopt;
}

void LaunchFused(const Device& device, const Gemm& gemm) {
  const Queue& queue = device.queue;
  const SplitKWorkspace workspace = WorkspaceOf(device);
  if (gemm.choice.kernel == GemmKernel::kSmallBatch) {
    return ForEachBuildUnit<kMmaBuildUnits>(
        [&]<int Unit> { LaunchSmallBatchGemm<Unit>(queue, gemm, workspace); });
  }
  if (gemm.choice.kernel == GemmKernel::kTiled) {
    return ForEachBuildUnit<kMmaBuildUnits>(
        [&]<int Unit> { LaunchTiledGemm<Unit>(queue, gemm, workspace); });
  }
#ifdef BITSIFT_HOPPER_GEMM
  ForEachBuildUnit<kHopperBuildUnits>(
      [&]<int Unit> { LaunchHopperGemm<Unit>(queue, gemm, workspace); });
#endif
}

SplitKWorkspace WorkspaceOf(const Device& device) {
  return {device.scratch[kSplitSums].data(), device.scratch[kSplitArrivals].data(),
          device.scratch[kLatchCounters].data()};
}

Operands QueueOperands(const Device& device, const LinearOp& op) {
  const Gemm gemm = Describe(device, op, 0);
  LaunchPrepareOperands(device.queue, gemm);
  return gemm.operands;
}

void RunGroupedGemm(const Device& device, const LinearOp& op, Precision precision,
                    const Passes& passes, const Grouping& grouping) {
  Gemm gemm = Describe(device, op, op.output_width());
  gemm.precision = precision;
  gemm.choice = grouping.choice.value_or(ChoosePassKernel(device.queue, passes.most_tokens));
  gemm.passes = passes;
  gemm.ups = grouping.ups;
  gemm.combine = grouping.combine;
  LaunchFused(device, gemm);
}

bool CanHandOver(const Device& device, const LinearOp& first, const LinearOp& second) {
  if (!first.has_transient_output || !first.gated || first.accumulate ||
      first.output_width() % NarrowRows::kBlock != 0 || second.input != first.output ||
      second.tokens != first.tokens || second.columns() != first.output_width() ||
      second.input_rows != nullptr || second.norm.kind != NormKind::kNone)
    return false;
  const std::optional<Gemm> writer = AsOneGemm(device, first);
  if (!writer || writer->choice.kernel != GemmKernel::kHopper) return false;
  const std::optional<Gemm> reader = AsOneGemm(device, second);
  // The small-batch kernel makes its own operands, from floats.
  if (!reader || reader->choice.kernel == GemmKernel::kSmallBatch) return false;
  // Operands of another type than f16, or with input scales, would be rounded a second time.
  return reader->choice.type == GemmType::k16Bit && !MultipliesInBf16(reader->format.codec) &&
         HasSimpleInputs(*reader);
}

void RunHandingOver(Device& device, const LinearOp& first, const LinearOp& second) {
  device.Enqueue(first.tokens, "starting a GEMM", [&](const Queue& /*queue*/) {
    ForEachGemm(device, first, [&](Gemm gemm) {
      gemm.narrows_output = true;
      LaunchFused(device, gemm);
    });
    ForEachGemm(device, second, [&](Gemm gemm) {
      gemm.inputs.are_narrow = true;
      device.status.Update(Multiply(device, gemm));
    });
  });
}

template <>
void Plan(const Device& device, const LinearOp& op, ScratchSizes& sizes) {
  PlanFusedGemm(device.queue, op.tokens, op.columns(), sizes);
  sizes.Need(kUpOutputs, UpFloats(op));

  if (device.cublas == nullptr || device.queue.options.deterministic ||
      op.tokens < kLeastCublasTokens)
    return;
  // Each matrix is padded to whole strips, and the strips to whole pairs.
  const int64_t padded_rows = op.total_rows() + int64_t{kMaxFusedMatrices + 1} * kStripRows;
  const auto slice_elements = [&](int64_t row_elements, int64_t element_bytes) {
    return std::clamp(device.slice_bytes / element_bytes, kPairRows * row_elements,
                      padded_rows * row_elements);
  };
  sizes.Need(kSliceWeights, slice_elements(RoundUp(op.columns(), kTileColumns) * 2, 1));
  sizes.Need(kSliceSums, slice_elements(op.tokens, sizeof(float)));
  sizes.Need(kCublasWorkspace, CublasLt::kWorkspaceBytes);
}

template <>
void Run(Device& device, const LinearOp& op) {
  device.Enqueue(op.tokens, "starting a GEMM", [&](const Queue& /*queue*/) {
    ForEachGemm(device, op,
                [&](const Gemm& gemm) { device.status.Update(Multiply(device, gemm)); });
  });
}

}  // namespace bitsift::gpu
