// The grid and the shared memory of a kernel that uses mma.sync.
#pragma once

#include <array>

#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

inline constexpr int kBlockWarps = 8;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;
inline constexpr int kMmaTokens = 8;

// The lengths that a ring of stages may have. A wait for copies names a constant, so they are few.
inline constexpr std::array kRingStages = {9, 5, 3, 2};

// A warp's sums in shared memory are [tokens][kPairRows]. The padding of a token puts the four that
// a warp stores at once in different banks, and that of a warp does the same for the two warps'
// sums that it loads at once.
inline constexpr int kTokenSumFloats = kPairRows + 4;
constexpr int WarpSumFloats(int tokens) { return tokens * kTokenSumFloats + kStripRows; }

// What a kernel was compiled for.
struct MmaShape {
  int tokens = 0;  // of a block
  int pairs = 0;   // of a block
  int stages_start = 0;
  int weight_bytes = 0;  // of a stage
};

// Places in shared memory are offsets.
struct MmaLaunch {
  int row_blocks = 0;
  int team_tiles = 0;   // the columns of each team
  int held_tokens = 0;  // that a stage, and a warp's sums, have room for
  int stages = 0;
  uint32_t stage_bytes = 0;
  uint32_t resident_start = 0;  // of the operands, with Preparer::kEveryBlock
  uint32_t sums_start = 0;
  SplitKWorkspace workspace;

  dim3 blocks;
  int cluster = 1;
  uint32_t shared_bytes = 0;
};

// Also sets the GEMM's preparer, and queues LaunchPrepareOperands if that is an earlier kernel.
MmaLaunch PrepareMmaLaunch(const Queue& queue, const MmaShape& shape,
                           const SplitKWorkspace& workspace, Gemm& gemm);

}  // namespace bitsift::gpu
