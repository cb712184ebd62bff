// Mixtures of experts. A token-expert pair is one token's use of one expert. The device sorts pairs
// by their expert, for a grouped GEMM, so the host never learns the routes.
#pragma once

#include <map>
#include <memory>

#include "kernels/cuda/linear/linear.h"

namespace bitsift::gpu {

inline constexpr int kExpertStacks = 3;  // gate, up and down

// The lists of passes. The gate's serves `up` too, unless a format of its own gives that a GEMM of
// its own.
enum PassList { kGatePasses, kDownPasses, kUpPasses, kPassLists };

// An operation's pairs, with those of an expert as neighbours.
struct TokenExpertPairs {
  int32_t* tokens = nullptr;  // [pairs]
  float* weights = nullptr;   // [pairs]
  int32_t* places = nullptr;  // [tokens][choices]: the pair of each route
  Pass* passes = nullptr;     // [lists][most_passes]
  int* used_passes = nullptr;
  int lists = 0;
  int pass_tokens = 0;  // with those back to a multiple of `alignment`
  int alignment = 1;
  int most_passes = 0;

  constexpr Pass* List(PassList list) const { return passes + int64_t{list} * most_passes; }
};

// The device's copies of experts that reside on the host. A slot holds an expert's slices.
struct ExpertCache {
  static constexpr int32_t kNone = -1;

  struct Fill {
    int32_t expert;  // kNone past the last
    int32_t slot;
  };

  int slots = 0;  // 0 if there is no cache
  int64_t slot_bytes = 0;
  std::byte* memory = nullptr;
  int32_t* slots_of = nullptr;    // [layers][experts]
  int32_t* owners = nullptr;      // [slots]: indexes into `slots_of`
  uint64_t* last_uses = nullptr;  // [slots], in ticks of `clock`
  uint64_t* clock = nullptr;      // operations so far
  Fill* fills = nullptr;          // [experts]: what the current operation must copy in
};

// A layer's experts as the kernels see them.
struct ExpertLayer {
  PackedMatrix stacks[kExpertStacks];  // a missing `up` has no rows and no bytes
  ExpertCache cache;
  int first_expert = 0;  // in ExpertCache::slots_of

  constexpr int experts() const { return stacks[0].slices; }
};

// What comes before the experts' GEMMs, in one kernel. Either part may be left out.
struct Dispatch {
  RouteOp route;  // unless it has no tokens

  // Unless there are no lists: sorts the pairs, and gives their experts slots in any cache.
  Routes routes;
  int tokens = 0;
  ExpertLayer layer;
  TokenExpertPairs pairs;

  unsigned* arrivals = nullptr;  // zero between launches
};

void LaunchDispatch(const Queue& queue, const Dispatch& dispatch);

// The same at the end of the router's GEMM, which must be one that IsPlainRouter.
bool IsPlainRouter(const Gemm& router);
void LaunchRouterGemm(const Queue& queue, const Gemm& router, const SplitKWorkspace& workspace,
                      const Dispatch& dispatch);

// Copies in the experts that were given a slot.
void LaunchFillSlots(const Queue& queue, const Dispatch& dispatch);

// Adds the pairs' outputs, [pairs][width], to the operation's.
void LaunchCombinePairs(const Queue& queue, const ExpertsOp& op, const TokenExpertPairs& pairs,
                        const float* outputs);

template <>
void Run(Device& device, const ExpertsOp& op);

inline std::span<float> OutputsOf(const ExpertsOp& op) {
  return {op.output, static_cast<size_t>(op.tokens * op.weights.down->rows())};
}

// One for each precision that the operation has tokens of.
std::vector<GemmCase> CasesOf(const Device& device, const ExpertsOp& op);

// Whether `route`, which is the operation before, can be part of the experts' own dispatch. So can
// the GEMM before that, if it is the router.
bool CanDispatchWith(const Device& device, const RouteOp& route, const ExpertsOp& experts);
bool IsRouterOf(const Device& device, const LinearOp& linear, const RouteOp& route);
void RunRoutedExperts(Device& device, const LinearOp* router, const RouteOp& route,
                      const ExpertsOp& experts);

// The memory of a device's expert caches, and which layers each serves.
class CachedExperts {
 public:
  // As Backend::CacheExperts.
  absl::StatusOr<int> Add(const Queue& queue, std::span<const ExpertWeights> layers, int64_t bytes);

  // With the cache that serves these experts, if there is one.
  ExpertLayer LayerOf(const ExpertWeights& weights) const;

 private:
  struct CachedLayer {
    ExpertCache cache;
    int first_expert = 0;
    std::shared_ptr<DeviceArrays> memory;  // of the cache
  };

  std::map<const Weights*, CachedLayer> layers_;  // by their gates
};

}  // namespace bitsift::gpu
