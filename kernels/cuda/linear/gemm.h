// A GEMM as the kernels see it, and the kernels that it is made of.
#pragma once

#include "kernels/cuda/linear/kernel_choice.h"
#include "kernels/cuda/weights/packed_weights.h"

namespace bitsift::gpu {

// Normed inputs in the operand type. In 16 bits, each token is divided by a power of two that
// brings its largest value just under 2^14, so no outlier overflows f16 and no quiet token
// underflows it. In 8 bits, its largest value becomes the type's.
struct Operands {
  std::byte* values = nullptr;  // as OperandOffset says, padded with zeros to Gemm::operand_tiles
  float* scales = nullptr;      // [tokens]: what each token's values were divided by
};

// The bytes of one token in one tile.
constexpr int TileOperandBytes(GemmType type) {
  return type == GemmType::k16Bit ? 2 * kTileColumns : kTileColumns;
}

// wgmma swizzles operands within groups of this many tokens, and takes two tiles at a step.
inline constexpr int kSwizzleTokens = 8;
inline constexpr int kHopperStepTiles = 2;

// What operands are made from. The fields are those of LinearOp.
struct Inputs {
  const float* values = nullptr;
  const int32_t* rows = nullptr;
  int columns = 0;
  Norm norm;
  bool are_narrow = false;  // as NarrowRows, with no norm, rows or input map
};

// The outputs of a GEMM that only the next one reads, in about half the bytes of the floats whose
// place they take. Each block of a row is in f16, under a power of two of its own, so no more is
// lost than in making operands.
struct NarrowRows {
  static constexpr int kBlock = kWarpSize;

  // `width` is a multiple of kBlock.
  BITSIFT_HOST_DEVICE NarrowRows(const float* floats, int64_t tokens, int64_t width)
      : values(reinterpret_cast<uint16_t*>(const_cast<float*>(floats))),
        scales(const_cast<float*>(floats) + tokens * width / 2) {}

  uint16_t* values;  // [tokens][width]
  float* scales;     // [tokens][width / kBlock]
};

// Who makes a GEMM's operands.
enum class Preparer {
  kEarlierKernel,
  kEveryBlock,   // of the small-batch kernel, for one token, in shared memory
  kFirstBlocks,  // of the small-batch kernel, a token each, while the others fetch weights
};

// One group of a grouped GEMM: neighbouring tokens that go through the same slice of the stacks.
struct alignas(16) Pass {
  int first_token;
  int tokens;
  int first_bias;      // of its slice
  int64_t offsets[2];  // for each matrix, as PackedMatrix::Moved takes them
};

// A list in device memory, which the device itself fills.
struct Passes {
  const Pass* list = nullptr;
  int count = 0;
  int most_tokens = 0;        // in a pass
  const int* used = nullptr;  // optional: only so many passes, from the first, were written
  // Whether the kernel just before the GEMM leaves the list, and the weights, alone. Those are then
  // read before the wait for it.
  bool are_settled = false;
  // Whether the batch is one token. Its passes then have one row each, and with Inputs::rows, all
  // have the same.
  bool of_one_token = false;
  // Whether a slice may have several passes. Chance then decides which of them a token is in, so
  // all must add up their products in the same order.
  bool may_share_slices = false;
};

// For the small-batch kernel, with no activation: the results of a grouped GEMM are weighted, and
// added up for each token of the batch. Only those sums are outputs.
struct Combination {
  int tokens = 0;                    // as Passes::most_tokens; 0 for no combination
  const int32_t* targets = nullptr;  // [Gemm::tokens], distinct within a pass
  const float* weights = nullptr;    // [Gemm::tokens]
};

// An output and its row, as one integer that orders as the output does (leaders.cuh).
using LeaderKey = unsigned long long;  // the type of atomicMax
inline constexpr int kLeaderBuckets = kRescoreScratch;

// Matrices of one format and input map times operands. The unit of work is a pair of strips: if
// `gated`, the same strip of both matrices; otherwise two neighbours among the strips of all the
// matrices.
struct Gemm {
  QuantFormat format;  // as packed
  Precision precision = Precision::kFull;
  KernelChoice choice;
  PackedMatrix matrices[kMaxFusedMatrices];
  int matrix_count = 0;
  int pairs = 0;
  int tokens = 0;
  Passes passes;  // optional, for one matrix or a gated pair; not for cuBLASLt
  Combination combine;
  Inputs inputs;
  Preparer preparer = Preparer::kEarlierKernel;
  int resident_rows = 0;  // of the input, with Preparer::kEveryBlock
  Operands operands;
  const float* bias = nullptr;  // [slices][all rows], optional
  Activation activation = Activation::kNone;
  bool gated = false;  // as in LinearOp
  bool accumulate = false;
  float scale = 1;
  // Optional, for a gate whose partner has a GEMM of its own: that GEMM's results. They are shaped
  // like `output`, and may be the same array.
  const float* ups = nullptr;
  float* output = nullptr;  // [tokens][output_stride]
  int64_t output_stride = 0;
  bool narrows_output = false;  // as NarrowRows; for a gated GEMM on the Hopper kernel
  // Optional, for one matrix on the small-batch kernel, with no activation or accumulation:
  // [tokens][kLeaderBuckets], each of which rises to the key of its best output.
  LeaderKey* leaders = nullptr;

  constexpr bool combines() const { return combine.tokens > 0; }
  constexpr int tiles() const { return matrices[0].tiles; }
  constexpr int operand_tiles() const {
    return choice.kernel == GemmKernel::kHopper ? RoundUp(tiles(), kHopperStepTiles) : tiles();
  }
};

inline constexpr int kPairRows = 2 * kStripRows;

constexpr bool MultipliesInBf16(Codec codec) { return codec == Codec::kBf16; }

// Whether each input is an aligned row of up to 4,096 whole octets that needs at most an RMS norm,
// as every one of a Llama is. Only such inputs can be narrow, or be prepared by the small-batch
// kernel itself.
bool HasSimpleInputs(const Gemm& gemm);

void LaunchPrepareOperands(const Queue& queue, const Gemm& gemm);

// The memory through which the blocks of one launch work together. All counts are zero between
// launches.
struct SplitKWorkspace {
  // Split-K: blocks that share the columns leave their partial sums here, and the last one adds
  // them.
  float* sums = nullptr;
  unsigned* arrivals = nullptr;  // [2 * multiprocessors]
  unsigned* latch = nullptr;     // [kLatchCounts], for Preparer::kFirstBlocks
};

inline constexpr int kLatchCounts = 3;

// The fused kernels are compiled in units, which build in parallel. Each function launches the
// kernel of gemm.choice if the GEMM's decoder belongs to the unit (see kBuildUnitOf), and otherwise
// does nothing.
inline constexpr int kMmaBuildUnits = 4;
inline constexpr int kHopperBuildUnits = 2;

// Each queues LaunchPrepareOperands first, where the kernel needs that.
template <int BuildUnit>
void LaunchSmallBatchGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace);
template <int BuildUnit>
void LaunchTiledGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace);
template <int BuildUnit>
void LaunchHopperGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace);

// Which of the build's code the current device runs.
struct LoadedCode {
  int architecture = 0;  // that it was compiled for: 80 for sm_80
  bool has_wgmma = false;
};

// Fails if the build has no code that the device can run.
cudaError_t FindLoadedCode(LoadedCode* code);

// Some of a GEMM's pairs of strips, on their way through dequantize + cuBLASLt.
struct CublasSlice {
  int first_pair = 0;
  int pairs = 0;
  // [pairs * kPairRows] rows without their factors, each in the type and order of a token's
  // operands.
  std::byte* weights = nullptr;
  float* sums = nullptr;  // [tokens][pairs * kPairRows]; int32 with int8 operands
};

void LaunchDequantizeSlice(const Queue& queue, const Gemm& gemm, const CublasSlice& slice);
void LaunchCublasEpilogue(const Queue& queue, const Gemm& gemm, const CublasSlice& slice);

}  // namespace bitsift::gpu
