// The kernel that multiplies each shape and batch.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/cuda/linear/kernel_choice.h"

namespace bitsift::gpu {

// A GEMM, or a layer's experts, as far as the choice of a kernel depends on it.
struct GemmCase {
  GemmShape shape;  // for experts, that of their first matrix, with the tokens of the batch
  bool is_coarse = false;
  int experts = 0;
  int choices = 0;         // of experts, for each token
  bool are_common = true;  // all the experts' formats

  // Batches up to the same power of two have the same kernel, and the same name.
  std::string Name() const;
  // No two run in the same way.
  std::vector<KernelChoice> Candidates(const Queue& queue) const;
  // Empty for cuBLASLt, and for experts, whose grids follow their routes.
  GemmGrid GridOf(const Queue& queue, const KernelChoice& choice) const;
};

class GemmPlan {
 public:
  // The choice that was set for the case, or else the built-in one.
  KernelChoice Choose(const Queue& queue, const GemmCase& gemm) const;

  bool Has(const GemmCase& gemm) const { return choices_.contains(KeyOf(gemm)); }
  void Set(const GemmCase& gemm, const KernelChoice& choice) { choices_[KeyOf(gemm)] = choice; }
  void Clear() { choices_.clear(); }

  // For tests: taken in place of any other choice, by each GEMM that the kernel can run.
  std::optional<KernelChoice> forced;

 private:
  using Key = std::tuple<Codec, int64_t, ScaleType, Shift, int64_t, int64_t, unsigned, bool, int,
                         int, bool>;
  static Key KeyOf(const GemmCase& gemm);

  std::map<Key, KernelChoice> choices_;
};

}  // namespace bitsift::gpu
