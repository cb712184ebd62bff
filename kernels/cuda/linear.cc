#include "kernels/cuda/linear.h"

#include <algorithm>

#include "base/status.h"

namespace bitsift::gpu {
namespace {

// A gate whose format differs from its partner's is worked out first, for this many tokens at once.
constexpr int kGateTokens = 64;

// How many of the first matrices have the same format.
size_t LeadingFormatCount(std::span<const Weights* const> weights) {
  const auto differs = [&](const Weights* other) {
    return other->format() != weights[0]->format();
  };
  return std::ranges::find_if(weights, differs) - weights.begin();
}

}  // namespace

LinearRunner::LinearRunner(const Queue& queue, CublasLt* cublas, int64_t slice_bytes,
                           const Limits& limits, ScratchAllocator& scratch)
    : queue_(queue), cublas_(cublas) {
  const int64_t tokens = std::max(limits.tokens, limits.sample_rows);
  const int64_t columns = RoundUp(limits.columns, kTileColumns);
  const int64_t most_rows = std::max<int64_t>(limits.rows, limits.vocabulary);
  operands_ = {scratch.Allocate<uint16_t>(tokens * columns), scratch.Allocate<float>(tokens)};
  split_ = {scratch.Allocate<float>(SplitScratchFloats(queue, tokens)),
            scratch.Allocate<unsigned>(queue.multiprocessors)};
  if (split_.arrivals != nullptr) {
    cudaMemsetAsync(split_.arrivals, 0, queue.multiprocessors * sizeof(unsigned), queue.stream);
  }
  gate_capacity_ = std::max(std::min<int64_t>(tokens, kGateTokens) * limits.rows, most_rows) / 2;
  gates_ = scratch.Allocate<float>(gate_capacity_);

  if (cublas == nullptr || tokens < kLeastDenseTokens) return;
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
    LinearOp gate = op;
    gate.tokens = std::min(chunk, op.tokens - first);
    gate.gated = false;
    if (op.input_rows != nullptr) {
      gate.input_rows += first;
    } else {
      gate.input += first * op.columns();
    }
    LinearOp partner = gate;

    gate.weights = op.weights.first(1);
    gate.accumulate = false;
    gate.output = gates_;
    RETURN_IF_ERROR(RunOneFormat(gate, width));

    partner.weights = op.weights.last(1);
    partner.activation = Activation::kNone;
    if (op.bias != nullptr) partner.bias += width;
    partner.output += first * width;
    RETURN_IF_ERROR(RunOneFormat(partner, width, gates_));
  }
  return absl::OkStatus();
}

absl::Status LinearRunner::RunOneFormat(const LinearOp& op, int64_t output_stride,
                                        const float* gates) const {
  Product product{.format = op.weights[0]->format(),
                  .tokens = op.tokens,
                  .operands = operands_,
                  .bias = op.bias,
                  .activation = op.activation,
                  .gated = op.gated,
                  .accumulate = op.accumulate,
                  .gates = gates,
                  .output = op.output,
                  .output_stride = output_stride};
  int strips = 0;
  for (const Weights* weights : op.weights) {
    product.matrices[product.matrix_count++] = PackedWeights::Of(weights);
    strips += PackedWeights::Of(weights).strips;
  }
  product.pairs = CeilDiv(strips, 2);

  LaunchPrepareOperands(queue_, op, MultipliesInBf16(product.format.codec), operands_);
  if (cublas_ != nullptr && op.tokens >= kLeastDenseTokens) return MultiplyInSlices(product);
  LaunchFusedLinear(queue_, product, split_);
  return absl::OkStatus();
}

absl::Status LinearRunner::MultiplyInSlices(const Product& product) const {
  const int64_t columns = int64_t{product.tiles()} * kTileColumns;
  const int64_t most_pairs =
      std::min(slice_weight_capacity_ / columns, slice_sum_capacity_ / product.tokens) / kPairRows;
  // Slices of one size, so that the last is not too small to fill the device.
  const int even_pairs = CeilDiv(product.pairs, CeilDiv(product.pairs, most_pairs));
  for (Slice slice = slice_; slice.first_pair < product.pairs; slice.first_pair += even_pairs) {
    slice.pairs = std::min(even_pairs, product.pairs - slice.first_pair);
    LaunchDecodeSlice(queue_, product, slice);
    RETURN_IF_ERROR(
        cublas_->Multiply(queue_.stream, {.tokens = product.tokens,
                                          .rows = int64_t{slice.pairs} * kPairRows,
                                          .columns = columns,
                                          .bf16 = MultipliesInBf16(product.format.codec),
                                          .weights = slice.weights,
                                          .operands = operands_.values,
                                          .sums = slice.sums,
                                          .workspace = workspace_}));
    LaunchFinishSlice(queue_, product, slice);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::gpu
