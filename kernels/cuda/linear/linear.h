#pragma once

#include "kernels/cuda/linear/product.h"
#include "kernels/cuda/runtime/cublas_lt.h"

namespace bitsift::gpu {

// The linear operation: its scratch memory, and the choice of its kernels.
class LinearRunner {
 public:
  LinearRunner() = default;

  // Without `cublas`, the fused kernels serve every batch. A slice's decoded weights take at most
  // `slice_bytes`, and so do its sums, unless a single pair of strips needs more.
  LinearRunner(const Queue& queue, CublasLt* cublas, int64_t slice_bytes, const Limits& limits,
               ScratchAllocator& scratch);

  absl::Status Run(const LinearOp& op) const;
  void RunChosenRows(const ChosenRowsOp& op) const;
  void RunRescore(const RescoreOp& op) const;

  // For stacks of one format. The passes cover the operation's tokens.
  void RunPasses(const LinearOp& op, Precision precision, const Passes& passes) const;

 private:
  // These take all of the operation's tokens as coarse, if any is.
  absl::Status RunOnePrecision(const LinearOp& op) const;
  // For matrices of one format.
  Product Describe(const LinearOp& op, int64_t output_stride) const;
  void Launch(const Product& product) const;
  absl::Status RunOneFormat(const LinearOp& op, int64_t output_stride,
                            const float* gates = nullptr) const;
  absl::Status RunSideBySide(const LinearOp& op) const;
  absl::Status RunMixedGate(const LinearOp& op) const;
  int SlicePairs(const Product& product) const;
  DenseProduct DenseProductOf(const Product& product, int pairs) const;
  bool CanMultiplyInSlices(const Product& product) const;
  absl::Status MultiplyInSlices(const Product& product) const;

  Queue queue_;
  CublasLt* cublas_ = nullptr;
  Operands operands_;
  Teamwork teamwork_;
  float* gates_ = nullptr;
  int64_t gate_capacity_ = 0;
  Slice slice_;
  int64_t slice_weight_capacity_ = 0;
  int64_t slice_sum_capacity_ = 0;
  std::byte* workspace_ = nullptr;
};

}  // namespace bitsift::gpu
