#include "kernels/cuda/linear/gemm_plan.h"

#include <bit>

#include "absl/strings/str_format.h"

namespace bitsift::gpu {
namespace {

unsigned BucketOf(const GemmCase& gemm) { return std::bit_ceil<unsigned>(gemm.shape.tokens); }

}  // namespace

std::string GemmCase::Name() const {
  std::string name =
      absl::StrFormat("%d x %d of %s%s, up to %d tokens", shape.rows, shape.columns,
                      FormatName(shape.format), is_coarse ? ", coarse" : "", BucketOf(*this));
  if (experts > 0) absl::StrAppendFormat(&name, ", for %d of %d experts", choices, experts);
  return name;
}

std::vector<KernelChoice> GemmCase::Candidates(const Queue& queue) const {
  if (experts == 0) return gpu::Candidates(queue, shape);
  // All the pairs of an expert are then one pass, which reads it once.
  if (shape.tokens <= kMostSmallBatchTokens) return {ChoosePassKernel(queue, shape.tokens)};
  return ExpertCandidates(queue, shape.tokens * choices / experts, are_common);
}

KernelChoice GemmPlan::Choose(const Queue& queue, const GemmCase& gemm) const {
  if (forced && gemm.experts == 0) {
    if (const auto choice = Adapted(queue, gemm.shape, *forced)) return *choice;
  }
  if (const auto known = choices_.find(KeyOf(gemm)); known != choices_.end()) return known->second;
  return gemm.experts == 0 ? BuiltInChoice(queue, gemm.shape) : gemm.Candidates(queue).front();
}

GemmPlan::Key GemmPlan::KeyOf(const GemmCase& gemm) {
  const auto& [format, rows, columns, tokens] = gemm.shape;
  return {format.codec, format.group_size, format.scale_type, format.shift,
          rows,         columns,           BucketOf(gemm),    gemm.is_coarse,
          gemm.experts, gemm.choices,      gemm.are_common};
}

}  // namespace bitsift::gpu
