// A block's work under a HopperSchedule. Each of its roles walks through the same list.
#pragma once

#include "kernels/cuda/device/hopper_ptx.cuh"
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/hopper/schedule.h"

namespace bitsift::gpu {

// Operands are swizzled by their token's number, so a block of tokens starts at a multiple of
// kSwizzleTokens, which may be so many tokens before its pass.
__device__ inline int LeadOf(const Pass& pass) { return pass.first_token % kSwizzleTokens; }

// Some steps of an output tile.
struct TileWork {
  int pass;
  int first_pair;
  int first_step;
  int end_step;
  int shared_tile;  // among those that stream-K shares out
};

// The block's piece of work with this number, which has no steps if it is past the last.
template <int Tokens>
__device__ TileWork WorkAt(const Gemm& gemm, const HopperSchedule& schedule, int index) {
  const int own = blockIdx.x;
  const int passes = PassCount(gemm, Tokens);
  const int tiles = passes * schedule.row_blocks;
  const int whole = min(schedule.whole_tiles, tiles);
  TileWork work{.end_step = schedule.steps};
  int tile = own + index * schedule.blocks;
  if (tile >= whole) {
    const int begin = own * schedule.share;
    const int end = min(begin + schedule.share, (tiles - whole) * schedule.steps);
    work.shared_tile = begin / schedule.steps + (tile - whole) / schedule.blocks;
    work.first_step = max(begin - work.shared_tile * schedule.steps, 0);
    work.end_step = min(end - work.shared_tile * schedule.steps, schedule.steps);
    tile = whole + work.shared_tile;
  }
  // Tiles that run at the same time have the same weights, or the same pass, in the L2 cache.
  const bool by_pass = gemm.passes.list != nullptr;
  const int inner = by_pass ? schedule.row_blocks : passes;
  work.pass = by_pass ? tile / inner : tile % inner;
  work.first_pair = (by_pass ? tile % inner : tile / inner) * kHopperPairs;
  return work;
}

// Calls visit(work, its number) for each of them in turn.
template <int Tokens, typename Visitor>
__device__ void ForEachWork(const Gemm& gemm, const HopperSchedule& schedule, Visitor visit) {
#pragma unroll 1
  for (int index = 0;; ++index) {
    const TileWork work = WorkAt<Tokens>(gemm, schedule, index);
    if (work.first_step >= work.end_step) return;
    visit(work, index);
  }
}

// The barriers of a ring of stages that producers fill and consumers empty.
template <int Stages>
struct RingBarriers {
  PhaseBarrier full[Stages];
  PhaseBarrier empty[Stages];
};

// A role's place in such a ring.
template <int Stages>
struct RingCursor {
  __device__ void Advance() {
    stage = stage == Stages - 1 ? 0 : stage + 1;
    parity ^= stage == 0;
  }

  // A new barrier counts as having ended a phase of parity 1, so every stage starts out empty.
  __device__ void AwaitEmpty(RingBarriers<Stages>& ring) const {
    ring.empty[stage].Wait(parity ^ 1);
  }
  __device__ void AwaitFull(RingBarriers<Stages>& ring) const { ring.full[stage].Wait(parity); }

  uint32_t stage = 0;
  uint32_t parity = 0;
};

}  // namespace bitsift::gpu
