#include "kernels/cuda/runtime/fusion.h"

#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/rows/selective.h"

namespace bitsift::gpu {
namespace {

template <typename T>
const T* OpAt(std::span<const Op> ops, size_t index) {
  return index < ops.size() ? std::get_if<T>(&ops[index]) : nullptr;
}

std::optional<Fusion> FindRoutedExperts(Device& device, std::span<const Op> ops) {
  const auto* router = OpAt<LinearOp>(ops, 0);
  const size_t first = router != nullptr ? 1 : 0;
  const auto* route = OpAt<RouteOp>(ops, first);
  const auto* experts = OpAt<ExpertsOp>(ops, first + 1);
  if (route == nullptr || experts == nullptr || !CanDispatchWith(device, *route, *experts) ||
      (router != nullptr && !IsRouterOf(device, *router, *route)))
    return std::nullopt;
  return Fusion{ops.first(first + 2),
                [=, &device] { RunRoutedExperts(device, router, *route, *experts); },
                OutputsOf(*experts), experts->weights.down->rows()};
}

std::optional<Fusion> FindHandOver(Device& device, std::span<const Op> ops) {
  const auto* first = OpAt<LinearOp>(ops, 0);
  const auto* second = OpAt<LinearOp>(ops, 1);
  if (first == nullptr || second == nullptr || !CanHandOver(device, *first, *second))
    return std::nullopt;
  return Fusion{ops.first(2), [=, &device] { RunHandingOver(device, *first, *second); },
                OutputsOf(*second), second->output_width()};
}

std::optional<Fusion> FindSelectiveHead(Device& device, std::span<const Op> ops) {
  const auto* scan = OpAt<LinearOp>(ops, 0);
  const auto* rescore = OpAt<RescoreOp>(ops, 1);
  if (scan == nullptr || rescore == nullptr || !CanPickLeaders(device, *scan, *rescore))
    return std::nullopt;
  return Fusion{ops.first(2), [=, &device] { RunPickingLeaders(device, *scan, *rescore); },
                OutputsOf(*scan), scan->output_width()};
}

}  // namespace

std::optional<Fusion> FindFusion(Device& device, std::span<const Op> ops) {
  if (auto fusion = FindRoutedExperts(device, ops)) return fusion;
  if (auto fusion = FindSelectiveHead(device, ops)) return fusion;
  return FindHandOver(device, ops);
}

}  // namespace bitsift::gpu
