// Chooses each token's experts. A warp takes a token, and lane i keeps its choice number i.
//
// An expert's key is the RankOf what it is chosen by, or 0 once it is taken or ruled out. Keys lie
// in shared memory, in rows of 32, and lane r keeps the best of row r. So a choice reads one row,
// however many experts there are.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/experts/experts.h"

namespace bitsift::gpu::routing {

static_assert(kMaxChosenExperts <= kWarpSize && kMaxExpertGroups <= kWarpSize &&
              kMaxExperts <= kWarpSize * kWarpSize);

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }

__device__ inline uint32_t BestOfLanes(uint32_t key) { return __reduce_max_sync(kAllLanes, key); }

// The lowest lane that holds `best`.
__device__ inline int LaneOf(uint32_t best, uint32_t key) {
  return __reduce_min_sync(kAllLanes, key == best ? Lane() : kWarpSize);
}

// The inverse of RankOf.
__device__ inline float ValueOf(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int32_t>(~key) >> 31 | 0x80000000));
}

// An expert's score is exp(logit - peak) / total.
struct Softmax {
  float peak = 0;
  float total = 1;
};

__device__ inline Softmax SoftmaxOf(const float* logits, int experts) {
  uint32_t best = 0;
  for (int expert = Lane(); expert < experts; expert += kWarpSize)
    best = max(best, RankOf(logits[expert]));
  const float peak = ValueOf(BestOfLanes(best));
  float total = 0;
  for (int expert = Lane(); expert < experts; expert += kWarpSize)
    total += expf(logits[expert] - peak);
  return {peak, WarpReduce(total, Sum())};
}

// The sum of the best two of `count` keys.
__device__ inline uint32_t GroupKey(const uint32_t* keys, int count) {
  uint32_t first = 0;
  uint32_t second = 0;
#pragma unroll 1
  for (int i = Lane(); i < count; i += kWarpSize) {
    second = max(second, min(first, keys[i]));
    first = max(first, keys[i]);
  }
  const uint32_t best = BestOfLanes(first);
  const uint32_t next = BestOfLanes(Lane() == LaneOf(best, first) ? second : first);
  return RankOf(ValueOf(best) + ValueOf(next));
}

// Rules out the experts of all but the best groups. Lane g keeps the key of group g.
__device__ inline void KeepBestGroups(const RouteOp& op, uint32_t* keys) {
  const int size = op.experts / op.groups;
  uint32_t key = 0;
  __syncwarp();
#pragma unroll 1
  for (int group = 0; group < op.groups; ++group) {
    const uint32_t of_group = GroupKey(keys + group * size, size);
    if (Lane() == group) key = of_group;
  }
#pragma unroll 1
  for (int i = 0; i < op.chosen_groups; ++i) {
    if (Lane() == LaneOf(BestOfLanes(key), key)) key = 0;
  }
  for (uint32_t rest = __ballot_sync(kAllLanes, key != 0); rest != 0; rest &= rest - 1) {
#pragma unroll 1
    for (int i = Lane(); i < size; i += kWarpSize) keys[(__ffs(rest) - 1) * size + i] = 0;
  }
  __syncwarp();
}

__device__ inline void WriteScoreKeys(const RouteOp& op, const float* logits,
                                      const Softmax& softmax, uint32_t* keys) {
#pragma unroll 4
  for (int expert = Lane(); expert < op.experts; expert += kWarpSize) {
    const float score = op.scoring == Scoring::kSigmoid
                            ? 1 / (1 + expf(-logits[expert]))
                            : expf(logits[expert] - softmax.peak) / softmax.total;
    keys[expert] = RankOf(score + (op.bias != nullptr ? op.bias[expert] : 0));
  }
  if (op.groups > 1) KeepBestGroups(op, keys);
}

// Returns this lane's choice, or 0 past the last. A lane touches only its own column of the keys.
__device__ inline int Choose(const RouteOp& op, uint32_t* keys) {
  const auto key_in = [&](int row) {
    const int expert = row * kWarpSize + Lane();
    return expert < op.experts ? keys[expert] : 0;
  };
  uint32_t best_of_row = 0;
#pragma unroll 1
  for (int row = 0; row * kWarpSize < op.experts; ++row) {
    const uint32_t best = BestOfLanes(key_in(row));
    if (Lane() == row) best_of_row = best;
  }
  int chosen = 0;
#pragma unroll 1
  for (int choice = 0; choice < op.routes.choices; ++choice) {
    const uint32_t best = BestOfLanes(best_of_row);
    const int row = LaneOf(best, best_of_row);
    const uint32_t key = key_in(row);
    const int column = LaneOf(best, key);
    if (Lane() == choice) chosen = row * kWarpSize + column;
    if (Lane() == column) keys[row * kWarpSize + column] = 0;
    const uint32_t next = BestOfLanes(Lane() == column ? 0 : key);
    if (Lane() == row) best_of_row = next;
  }
  return chosen;
}

// `keys` is shared memory for a key of each expert.
__device__ inline void Route(const RouteOp& op, int64_t token, uint32_t* keys) {
  const float* logits = op.logits + token * (op.experts + op.extra_width);
  const bool sigmoid = op.scoring == Scoring::kSigmoid;
  const bool by_scores = op.bias != nullptr || op.groups > 1;

  Softmax softmax;
  if (!sigmoid && (by_scores || !op.renormalize)) softmax = SoftmaxOf(logits, op.experts);
  // One NaN spoils every score of a softmax, and only the logits say which expert has it.
  if (by_scores && !isnan(softmax.total)) {
    WriteScoreKeys(op, logits, softmax, keys);
  } else {
#pragma unroll 4
    for (int expert = Lane(); expert < op.experts; expert += kWarpSize)
      keys[expert] = RankOf(logits[expert]);
  }
  const int chosen = Choose(op, keys);

  // Shares that are renormalized are relative to the best one, so that they cannot all underflow.
  const bool has_choice = Lane() < op.routes.choices;
  const float logit = has_choice ? logits[chosen] : -INFINITY;
  const float peak = op.renormalize ? ValueOf(BestOfLanes(RankOf(logit))) : softmax.peak;
  const float share = sigmoid ? expf(min(logit, 0.0f) - min(peak, 0.0f)) / (1 + expf(-fabsf(logit)))
                              : expf(logit - peak);
  const float total = op.renormalize ? WarpReduce(share, Sum()) : softmax.total;
  if (!has_choice) return;
  const int64_t route = token * op.routes.choices + Lane();
  op.routes.experts[route] = chosen;
  op.routes.weights[route] = share / total * (op.factors != nullptr ? op.factors[chosen] : 1);
}

}  // namespace bitsift::gpu::routing
