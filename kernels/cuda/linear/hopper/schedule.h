// The tile scheduler of the Hopper GEMM: which block takes which steps of which output tile.
#pragma once

#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// A block has two warpgroups that multiply, and each of their warps has a strip.
inline constexpr int kHopperStrips = 8;
inline constexpr int kHopperPairs = kHopperStrips / 2;
inline constexpr int kHopperRows = kHopperStrips * kStripRows;

// An output tile is a block of tokens, or a pass, times kHopperRows rows. Blocks take turns with
// the first `whole_tiles`. The steps of the other tiles are laid end to end, and each block takes
// `share` of them (stream-K).
struct HopperSchedule {
  int blocks = 0;
  int row_blocks = 0;
  int steps = 0;  // of a tile
  int whole_tiles = 0;
  int share = 0;
  SplitKWorkspace workspace;
};

HopperSchedule ScheduleHopperGemm(const Queue& queue, const Gemm& gemm,
                                  const SplitKWorkspace& workspace);

}  // namespace bitsift::gpu
