#include "kernels/cuda/linear/gemm_plan.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "kernels/cuda/linear/hopper/schedule.h"
#include "kernels/cuda/linear/mma_launch.h"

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
  if (experts == 0) {
    std::vector<KernelChoice> distinct;
    for (const KernelChoice& choice : gpu::Candidates(queue, shape)) {
      const auto is_alike = [&](const KernelChoice& other) {
        return other.kernel == choice.kernel && other.block_tokens == choice.block_tokens &&
               GridOf(queue, other) == GridOf(queue, choice);
      };
      if (std::ranges::none_of(distinct, is_alike)) distinct.push_back(choice);
    }
    return distinct;
  }
  // All the pairs of an expert are then one pass, which reads it once.
  if (shape.tokens <= kMostSmallBatchTokens) return {ChoosePassKernel(queue, shape.tokens)};
  return ExpertCandidates(queue, shape.tokens * choices / experts, are_common);
}

GemmGrid GemmCase::GridOf(const Queue& queue, const KernelChoice& choice) const {
  if (experts > 0 || choice.kernel == GemmKernel::kCublas) return {};
  Gemm gemm{.format = shape.format,
            .choice = choice,
            .pairs = static_cast<int>(CeilDiv(shape.rows, kPairRows)),
            .tokens = shape.tokens};
  gemm.matrices[0].tiles = CeilDiv(shape.columns, kTileColumns);
  if (choice.kernel != GemmKernel::kHopper) return GridOfMmaGemm(queue, gemm);
  const HopperSchedule schedule = ScheduleHopperGemm(queue, gemm, {});
  return {schedule.blocks, schedule.share < schedule.steps ? schedule.share : 0};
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
