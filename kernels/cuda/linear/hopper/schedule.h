// The tile scheduler of the Hopper GEMM: which cluster takes which steps of which output tile.
#pragma once

#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// A block has two warpgroups that multiply, and each of their warps has a strip.
inline constexpr int kHopperStrips = 8;
inline constexpr int kHopperPairs = kHopperStrips / 2;
inline constexpr int kHopperRows = kHopperStrips * kStripRows;

// An output tile is a block of tokens, or a pass, times the rows of one cluster. Clusters take
// turns with the first `whole_tiles`. The steps of the other tiles are laid end to end, and each
// cluster takes `share` of them (stream-K).
struct HopperSchedule {
  int cluster = 1;  // blocks
  int clusters = 0;
  int row_blocks = 0;  // of a cluster's rows each
  int steps = 0;       // of a tile
  int whole_tiles = 0;
  int share = 0;
  SplitKWorkspace workspace;
};

HopperSchedule ScheduleHopperGemm(const Queue& queue, const Gemm& gemm,
                                  const SplitKWorkspace& workspace);

}  // namespace bitsift::gpu
