// The grid and the shared memory of a kernel that uses mma.sync.
#pragma once

#include <algorithm>

#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

inline constexpr int kBlockWarps = 8;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;
inline constexpr int kMmaTokens = 8;

inline constexpr int kMostStages = 9;

// A warp's sums in shared memory are [tokens][kPairRows]. The padding of a token puts the four that
// a warp stores at once in different banks.
inline constexpr int kTokenSumFloats = kPairRows + 4;

// The smallest tile looks up its epilogue's rows early, and keeps them in shared memory. A GPU with
// 100 KB has no room for that beside larger tiles.
constexpr bool PlansAhead(int tokens) { return tokens == kMmaTokens; }
inline constexpr int kFinishPlanBytes = 32;

// The pairs of strips in a block tile of so many tokens.
constexpr int BlockPairs(int tokens) { return std::min(tokens / kMmaTokens, 4); }

// What a kernel was compiled for.
struct MmaShape {
  int tokens = 0;  // of a block
  int stages_start = 0;
  int weight_bytes = 0;  // of a stage
};

// All that is the same for every thread, as a warp has few steps to spread its set-up over. Places
// in shared memory are offsets.
struct MmaLaunch {
  int row_blocks = 0;
  int items = 0;        // row blocks of all passes, if the host knows the number of passes
  int block_tiles = 0;  // along the columns, for each split; 0 if passes are combined
  int round_bits = 0;   // a Round has up to 2^round_bits items
  bool keeps_items_whole = false;  // each is then one team's, wherever it lies in its round
  int held_tokens = 0;             // that a warp's operands and sums have room for
  int scale_units = 1;             // neighbouring units that always have one scale: 1 or kTileUnits
  // Fours of floats that the small-batch kernel prepares at once, and the zeros that follow them.
  int input_quads = 0;
  uint32_t padding_quads = 0;
  int release_steps = 0;  // after which the small-batch kernel lets the next one start
  int stages = 0;
  uint32_t stage_bytes = 0;
  uint32_t ring_bytes = 0;
  // Operands that stay in shared memory, if any. Tokens that a block copies there lie a stride
  // apart.
  uint32_t resident_start = 0;
  uint32_t resident_bytes = 0;
  uint32_t resident_stride = 0;
  uint32_t plans_start = 0;
  uint32_t sums_start = 0;
  uint32_t warp_sum_bytes = 0;
  SplitKWorkspace workspace;

  dim3 blocks;
  uint32_t shared_bytes = 0;
};

GemmGrid GridOfMmaGemm(const Queue& queue, const Gemm& gemm);

// Also sets the GEMM's preparer, and queues LaunchPrepareOperands if that is an earlier kernel.
MmaLaunch PrepareMmaLaunch(const Queue& queue, const MmaShape& shape,
                           const SplitKWorkspace& workspace, Gemm& gemm);

}  // namespace bitsift::gpu
