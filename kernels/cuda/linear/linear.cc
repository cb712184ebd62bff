#include "kernels/cuda/linear/linear.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/rows/rows.h"

namespace bitsift::gpu {
namespace {

// A gate whose format differs from its partner's is worked out first, for this many tokens at once.
constexpr int kGateTokens = 64;

// How many of the first matrices have the same format and input map, and so share operands.
size_t LeadingFormatCount(std::span<const Weights* const> weights) {
  const auto differs = [&](const Weights* other) {
    if (other == weights[0]) return false;
    return other->format() != weights[0]->format() ||
           other->input_maps() != weights[0]->input_maps();
  };
  return std::ranges::find_if(weights, differs) - weights.begin();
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

}  // namespace

LinearRunner::LinearRunner(const Queue& queue, CublasLt* cublas, int64_t slice_bytes,
                           const Limits& limits, ScratchAllocator& scratch)
    : queue_(queue), cublas_(cublas) {
  const int64_t tokens = std::max(limits.tokens, limits.sample_rows);
  const int64_t columns = RoundUp(limits.columns, kTileColumns);
  const int64_t most_rows = std::max<int64_t>(limits.rows, limits.vocabulary);
  const int64_t visits = int64_t{limits.tokens} * limits.expert_choices;
  const int64_t visit_columns =
      RoundUp(std::max(limits.expert_inputs, limits.expert_size), kTileColumns);
  operands_ = {scratch.Allocate<std::byte>(
                   2 * std::max(RoundUp(tokens, 8) * columns, visits * visit_columns)),
               scratch.Allocate<float>(std::max(tokens, visits))};
  teamwork_ = {scratch.Allocate<float>(TeamworkFloats(queue, tokens)),
               scratch.AllocateZeros(queue, queue.multiprocessors),
               scratch.AllocateZeros(queue, kGateCounts)};
  gate_capacity_ = std::max(std::min<int64_t>(tokens, kGateTokens) * limits.rows, most_rows) / 2;
  gates_ = scratch.Allocate<float>(gate_capacity_);

  if (ChooseKernel(queue, Codec::kF16, tokens, cublas != nullptr).kernel != Kernel::kDense) return;
  const int64_t padded_rows = most_rows + int64_t{kMaxFusedMatrices + 1} * kStripRows;
  const auto capacity = [&](int64_t row_elements, int64_t element_bytes) {
    return std::clamp(slice_bytes / element_bytes, kPairRows * row_elements,
                      padded_rows * row_elements);
  };
  slice_weight_capacity_ = capacity(columns, sizeof(uint16_t));
  slice_sum_capacity_ = capacity(tokens, sizeof(float));
  slice_ = {.weights = scratch.Allocate<uint16_t>(slice_weight_capacity_),
            .sums = scratch.Allocate<float>(slice_sum_capacity_)};
  workspace_ = scratch.Allocate<std::byte>(CublasLt::kWorkspaceBytes);
}

absl::Status LinearRunner::Run(const LinearOp& op) const {
  const auto has_planes = [](const Weights* matrix) {
    return matrix->format().codec == Codec::kInt4Plus4;
  };
  const int coarse = std::ranges::any_of(op.weights, has_planes) ? op.coarse_tokens : 0;
  // With one block of tokens in a launch, how the columns are split depends on the matrix alone.
  const int most =
      queue_.options.deterministic ? ChoosePassKernel(queue_, op.tokens).block_tokens : op.tokens;
  for (int first = 0, count = 0; first < op.tokens; first += count) {
    count = std::min(most, (first < coarse ? coarse : op.tokens) - first);
    RETURN_IF_ERROR(RunOnePrecision(TokensOf(op, first, count)));
  }
  return absl::OkStatus();
}

void LinearRunner::RunChosenRows(const ChosenRowsOp& op) const {
  LaunchPrepareOperands(queue_, Describe(op.linear, 0));
  LaunchChosenRows(queue_, op, operands_);
}

void LinearRunner::RunRescore(const RescoreOp& op) const {
  LaunchPrepareOperands(queue_, Describe(op.linear, 0));
  LaunchRescore(queue_, op, operands_);
}

void LinearRunner::RunPasses(const LinearOp& op, Precision precision, const Passes& passes) const {
  Product product = Describe(op, op.output_width());
  product.precision = precision;
  product.choice = ChoosePassKernel(queue_, passes.most_tokens);
  product.passes = passes;
  Launch(product);
}

void LinearRunner::Launch(const Product& product) const {
  if (product.choice.kernel == Kernel::kNarrow)
    return LaunchNarrowLinear(queue_, product, teamwork_);
  if (product.choice.kernel == Kernel::kWide) return LaunchWideLinear(queue_, product, teamwork_);
  LaunchHopperLinear(queue_, product, teamwork_);
}

absl::Status LinearRunner::RunOnePrecision(const LinearOp& op) const {
  if (LeadingFormatCount(op.weights) == op.weights.size()) {
    return RunOneFormat(op, op.output_width());
  }
  return op.gated ? RunMixedGate(op) : RunSideBySide(op);
}

absl::Status LinearRunner::RunSideBySide(const LinearOp& op) const {
  LinearOp part = op;
  for (auto rest = op.weights; !rest.empty(); rest = rest.subspan(part.weights.size())) {
    part.weights = rest.first(LeadingFormatCount(rest));
    RETURN_IF_ERROR(RunOneFormat(part, op.output_width()));
    part.output += part.output_width();
    if (part.bias != nullptr) part.bias += part.output_width();
  }
  return absl::OkStatus();
}

absl::Status LinearRunner::RunMixedGate(const LinearOp& op) const {
  const int64_t width = op.output_width();
  const int64_t chunk = gate_capacity_ / width;
  for (int64_t first = 0; first < op.tokens; first += chunk) {
    LinearOp gate = TokensOf(op, first, std::min(chunk, op.tokens - first));
    gate.gated = false;
    LinearOp partner = gate;

    gate.weights = op.weights.first(1);
    gate.accumulate = false;
    gate.scale = 1;
    gate.output = gates_;
    RETURN_IF_ERROR(RunOneFormat(gate, width));

    partner.weights = op.weights.last(1);
    partner.activation = Activation::kNone;
    if (op.bias != nullptr) partner.bias += width;
    RETURN_IF_ERROR(RunOneFormat(partner, width, gates_));
  }
  return absl::OkStatus();
}

Product LinearRunner::Describe(const LinearOp& op, int64_t output_stride) const {
  Product product{.format = op.weights[0]->format(),
                  .precision = op.coarse_tokens > 0 ? Precision::kCoarse : Precision::kFull,
                  .tokens = op.tokens,
                  .inputs = {op.input, op.input_rows, static_cast<int>(op.columns()), op.norm},
                  .operands = operands_,
                  .bias = op.bias,
                  .activation = op.activation,
                  .gated = op.gated,
                  .accumulate = op.accumulate,
                  .scale = op.scale,
                  .output = op.output,
                  .output_stride = output_stride};
  int strips = 0;
  for (const Weights* weights : op.weights) {
    product.matrices[product.matrix_count++] = PackedWeights::Of(weights);
    strips += PackedWeights::Of(weights).strips;
  }
  product.pairs = CeilDiv(strips, 2);
  return product;
}

absl::Status LinearRunner::RunOneFormat(const LinearOp& op, int64_t output_stride,
                                        const float* gates) const {
  Product product = Describe(op, output_stride);
  product.choice = ChooseKernel(queue_, product.format.codec, op.tokens, cublas_ != nullptr);
  product.gates = gates;
  if (product.choice.kernel == Kernel::kDense) {
    if (CanMultiplyInSlices(product)) return MultiplyInSlices(product);
    product.choice = ChooseKernel(queue_, product.format.codec, op.tokens, false);
  }
  Launch(product);
  return absl::OkStatus();
}

int LinearRunner::SlicePairs(const Product& product) const {
  const int64_t columns = int64_t{product.tiles()} * kTileColumns;
  const int64_t most_pairs =
      std::min(slice_weight_capacity_ / columns, slice_sum_capacity_ / product.tokens) / kPairRows;
  // Slices of one size, so that the last is not too small to fill the device.
  return CeilDiv(product.pairs, CeilDiv(product.pairs, most_pairs));
}

DenseProduct LinearRunner::DenseProductOf(const Product& product, int pairs) const {
  return {.tokens = product.tokens,
          .rows = int64_t{pairs} * kPairRows,
          .columns = int64_t{product.tiles()} * kTileColumns,
          .bf16 = MultipliesInBf16(product.format.codec),
          .weights = slice_.weights,
          .operands = reinterpret_cast<const uint16_t*>(operands_.values),
          .sums = slice_.sums,
          .workspace = workspace_};
}

// Asked before the first slice, as one that has been added to the output cannot be taken back.
bool LinearRunner::CanMultiplyInSlices(const Product& product) const {
  const int pairs = SlicePairs(product);
  return cublas_->CanMultiply(DenseProductOf(product, pairs)) &&
         cublas_->CanMultiply(DenseProductOf(product, (product.pairs - 1) % pairs + 1));
}

absl::Status LinearRunner::MultiplyInSlices(const Product& product) const {
  LaunchPrepareOperands(queue_, product);
  const int even_pairs = SlicePairs(product);
  for (Slice slice = slice_; slice.first_pair < product.pairs; slice.first_pair += even_pairs) {
    slice.pairs = std::min(even_pairs, product.pairs - slice.first_pair);
    LaunchDecodeSlice(queue_, product, slice);
    RETURN_IF_ERROR(cublas_->Multiply(queue_.stream, DenseProductOf(product, slice.pairs)));
    LaunchFinishSlice(queue_, product, slice);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
