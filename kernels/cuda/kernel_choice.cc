#include "kernels/cuda/kernel_choice.h"

#include <algorithm>
#include <span>

namespace bitsift::gpu {
namespace {

struct Row {
  int least_tokens;
  Kernel kernel;
  int block_tokens;
};

// The dense path first writes out every weight in 16 bits, and only a large batch earns that back.
constexpr Row kPortable[] = {{1, Kernel::kNarrow, 8},
                             {9, Kernel::kNarrow, 16},
                             {17, Kernel::kWide, 32},
                             {33, Kernel::kWide, 64},
                             {256, Kernel::kDense}};
constexpr Row kHopper[] = {{1, Kernel::kNarrow, 8},
                           {9, Kernel::kNarrow, 16},
                           {17, Kernel::kHopper, 64},
                           {65, Kernel::kHopper, kMostBlockTokens},
                           {1024, Kernel::kDense}};
// These two add up each output in the same order.
constexpr Row kDeterministic[] = {{1, Kernel::kWide, 32}, {33, Kernel::kWide, 64}};

KernelChoice LookUp(std::span<const Row> table, int tokens, bool may_be_dense) {
  KernelChoice choice;
  for (const Row& row : table) {
    if (tokens >= row.least_tokens && (may_be_dense || row.kernel != Kernel::kDense))
      choice = {row.kernel, row.block_tokens};
  }
  return choice;
}

}  // namespace

KernelChoice ChooseKernel(const Queue& queue, Codec codec, int tokens, bool has_cublas) {
  const GpuOptions& options = queue.options;
  const Activations activations = HasByteKernels(codec) ? options.activations : Activations::k16Bit;
  const bool may_be_dense = has_cublas && activations == Activations::k16Bit;
  const int least_dense = queue.overrides.least_dense_tokens;
  if (may_be_dense && least_dense > 0 && tokens >= least_dense) return {Kernel::kDense};
  std::span<const Row> table = queue.uses.wgmma ? kHopper : kPortable;
  if (options.deterministic) table = kDeterministic;
  KernelChoice choice = LookUp(table, tokens, may_be_dense);
  // A few tokens wait for memory, and would gain nothing from 8 bits.
  if (choice.kernel == Kernel::kNarrow || activations == Activations::k16Bit) return choice;
  choice.activations = activations;
  // mma.sync has one kernel in 8 bits, and wgmma needs a second set of sums in FP8.
  if (choice.kernel == Kernel::kWide || activations == Activations::kFp8) choice.block_tokens = 64;
  return choice;
}

KernelChoice ChoosePassKernel(const Queue& queue, int tokens) {
  if (queue.options.deterministic) return LookUp(kDeterministic, tokens, false);
  return LookUp(kPortable, tokens, false);
}

}  // namespace bitsift::gpu
