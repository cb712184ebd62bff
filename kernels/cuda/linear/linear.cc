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
constexpr ScratchArray<uint16_t> kSliceWeights{{"dequantized weights"}};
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
    return other->format() != weights[0]->format() ||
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
      .format = op.weights[0]->format(),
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

template <int Count>
void ForEachBuildUnit(const auto& launch) {
  if constexpr (Count > 1) ForEachBuildUnit<Count - 1>(launch);
  launch.template operator()<Count - 1>();
}

void LaunchFused(const Device& device, const Gemm& gemm) {
  const Queue& queue = device.queue;
  const SplitKWorkspace workspace{device.scratch[kSplitSums].data(),
                                  device.scratch[kSplitArrivals].data(),
                                  device.scratch[kLatchCounters].data()};
  if (gemm.choice.kernel == GemmKernel::kSmallBatch) {
    return ForEachBuildUnit<kMmaBuildUnits>(
        [&]<int Unit> { LaunchSmallBatchGemm<Unit>(queue, gemm, workspace); });
  }
  LaunchPrepareOperands(queue, gemm);
  if (gemm.choice.kernel == GemmKernel::kTiled) {
    return ForEachBuildUnit<kMmaBuildUnits>(
        [&]<int Unit> { LaunchTiledGemm<Unit>(queue, gemm, workspace); });
  }
#ifdef BITSIFT_HOPPER_GEMM
  ForEachBuildUnit<kHopperBuildUnits>(
      [&]<int Unit> { LaunchHopperGemm<Unit>(queue, gemm, workspace); });
#endif
}

// The pairs of strips that cuBLASLt is given at once. Their dequantized weights take at most
// `slice_bytes`, and so do their sums, unless a single pair needs more.
int SlicePairs(const Device& device, const Gemm& gemm) {
  const int64_t row_bytes = std::max(int64_t{gemm.tiles()} * kTileColumns * sizeof(uint16_t),
                                     gemm.tokens * sizeof(float));
  const int64_t most_pairs = std::max<int64_t>(device.slice_bytes / row_bytes / kPairRows, 1);
  // Slices of one size, so that the last is not too small to fill the device.
  return CeilDiv(gemm.pairs, CeilDiv(gemm.pairs, most_pairs));
}

CublasGemm CublasGemmOf(const Device& device, const Gemm& gemm, int pairs) {
  return {.tokens = gemm.tokens,
          .rows = int64_t{pairs} * kPairRows,
          .columns = int64_t{gemm.tiles()} * kTileColumns,
          .bf16 = MultipliesInBf16(gemm.format.codec),
          .weights = device.scratch[kSliceWeights].data(),
          .operands = reinterpret_cast<const uint16_t*>(gemm.operands.values),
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

absl::Status RunOneFormat(const Device& device, const LinearOp& op, int64_t output_stride,
                          const float* ups = nullptr) {
  const Queue& queue = device.queue;
  Gemm gemm = Describe(device, op, output_stride);
  gemm.choice = ChooseKernel(queue, gemm.format.codec, op.tokens, queue.uses.cublaslt);
  gemm.ups = ups;
  if (gemm.choice.kernel == GemmKernel::kCublas) {
    if (CanMultiplyInSlices(device, gemm)) return MultiplyInSlices(device, gemm);
    gemm.choice = ChooseKernel(queue, gemm.format.codec, op.tokens, false);
  }
  LaunchFused(device, gemm);
  return absl::OkStatus();
}

absl::Status RunSideBySide(const Device& device, const LinearOp& op) {
  LinearOp part = op;
  for (std::span<const Weights* const> rest = op.weights; !rest.empty();
       rest = rest.subspan(part.weights.size())) {
    part.weights = LeadingAlike(rest);
    RETURN_IF_ERROR(RunOneFormat(device, part, op.output_width()));
    part.output += part.output_width();
    if (part.bias != nullptr) part.bias += part.output_width();
  }
  return absl::OkStatus();
}

absl::Status RunMixedGate(const Device& device, const LinearOp& op) {
  float* const ups = device.scratch[kUpOutputs].data();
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
    RETURN_IF_ERROR(RunOneFormat(device, partner, width));
    RETURN_IF_ERROR(RunOneFormat(device, gate, width, ups));
  }
  return absl::OkStatus();
}

absl::Status RunOnePrecision(const Device& device, const LinearOp& op) {
  if (LeadingAlike(op.weights) == op.weights) return RunOneFormat(device, op, op.output_width());
  return op.gated ? RunMixedGate(device, op) : RunSideBySide(device, op);
}

absl::Status RunEachPrecision(const Device& device, const LinearOp& op) {
  const Queue& queue = device.queue;
  const auto has_planes = [](const Weights* matrix) {
    return matrix->format().codec == Codec::kInt4Plus4;
  };
  const int coarse = std::ranges::any_of(op.weights, has_planes) ? op.coarse_tokens : 0;
  // Batch invariance: with one block of tokens in a launch, split-K depends on the matrix alone.
  const int most =
      queue.options.deterministic ? ChoosePassKernel(queue, op.tokens).block_tokens : op.tokens;
  for (int first = 0, count = 0; first < op.tokens; first += count) {
    count = std::min(most, (first < coarse ? coarse : op.tokens) - first);
    RETURN_IF_ERROR(RunOnePrecision(device, TokensOf(op, first, count)));
  }
  return absl::OkStatus();
}

}  // namespace

void PlanFusedGemm(const Queue& queue, int64_t tokens, int64_t columns, ScratchSizes& sizes) {
  sizes.Need(kOperandValues, 2 * RoundUp(tokens, 8) * RoundUp(columns, kTileColumns));
  sizes.Need(kOperandScales, tokens);
  sizes.Need(kSplitSums, SplitKFloats(queue, tokens));
  sizes.Need(kSplitArrivals, queue.multiprocessors);
  sizes.Need(kLatchCounters, kLatchCounts);
}

Operands QueueOperands(const Device& device, const LinearOp& op) {
  const Gemm gemm = Describe(device, op, 0);
  LaunchPrepareOperands(device.queue, gemm);
  return gemm.operands;
}

void RunGroupedGemm(const Device& device, const LinearOp& op, Precision precision,
                    const Passes& passes, const float* ups) {
  Gemm gemm = Describe(device, op, op.output_width());
  gemm.precision = precision;
  gemm.choice = ChoosePassKernel(device.queue, passes.most_tokens);
  gemm.passes = passes;
  gemm.ups = ups;
  LaunchFused(device, gemm);
}

template <>
void Plan(const Device& device, const LinearOp& op, ScratchSizes& sizes) {
  PlanFusedGemm(device.queue, op.tokens, op.columns(), sizes);
  sizes.Need(kUpOutputs, UpFloats(op));

  // A failed self-check may turn wgmma off, and cuBLASLt then takes smaller batches.
  Queue without_wgmma = device.queue;
  without_wgmma.uses.wgmma = false;
  if (ChooseKernel(without_wgmma, Codec::kF16, op.tokens, device.cublas != nullptr).kernel !=
      GemmKernel::kCublas)
    return;
  // Each matrix is padded to whole strips, and the strips to whole pairs.
  const int64_t padded_rows = op.total_rows() + int64_t{kMaxFusedMatrices + 1} * kStripRows;
  const auto slice_elements = [&](int64_t row_elements, int64_t element_bytes) {
    return std::clamp(device.slice_bytes / element_bytes, kPairRows * row_elements,
                      padded_rows * row_elements);
  };
  sizes.Need(kSliceWeights, slice_elements(RoundUp(op.columns(), kTileColumns), sizeof(uint16_t)));
  sizes.Need(kSliceSums, slice_elements(op.tokens, sizeof(float)));
  sizes.Need(kCublasWorkspace, CublasLt::kWorkspaceBytes);
}

template <>
void Run(Device& device, const LinearOp& op) {
  device.Enqueue(op.tokens, "starting a GEMM", [&](const Queue& /*queue*/) {
    device.status.Update(RunEachPrecision(device, op));
  });
}

}  // namespace bitsift::gpu
