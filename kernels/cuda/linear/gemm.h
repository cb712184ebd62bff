// A GEMM as the kernels see it, and the kernels that it is made of.
#pragma once

#include "kernels/cuda/linear/kernel_choice.h"
#include "kernels/cuda/weights/packed_weights.h"

namespace bitsift::gpu {

// Normed inputs in the operand type. In 16 bits, each token is divided by a power of two that
// brings its largest value just under 2^14, so no outlier overflows f16 and no quiet token
// underflows it. In 8 bits, its largest value becomes the type's.
struct Operands {
  std::byte* values = nullptr;  // as OperandOffset says, padded with zeros to whole tiles
  float* scales = nullptr;      // [tokens]: what each token's values were divided by
};

// What operands are made from. The fields are those of LinearOp.
struct Inputs {
  const float* values = nullptr;
  const int32_t* rows = nullptr;
  int columns = 0;
  Norm norm;
};

// Who makes a GEMM's operands.
enum class Preparer {
  kEarlierKernel,
  kEveryBlock,   // of the small-batch kernel, for one token, in its own shared memory
  kFirstBlocks,  // of the small-batch kernel, a token each, while the others fetch weights
};

// One group of a grouped GEMM: neighbouring tokens that go through the same slice of the stacks.
struct alignas(16) Pass {
  int first_token;
  int tokens;
  int first_bias;      // of its slice
  int64_t offsets[2];  // for each matrix, as PackedMatrix::Moved takes them
};

// A list in device memory, which the device itself fills. Unused passes have no tokens.
struct Passes {
  const Pass* list = nullptr;
  int count = 0;
  int most_tokens = 0;  // as ChoosePassKernel takes it
};

// Matrices of one format and input map times operands. The unit of work is a pair of strips: if
// `gated`, the same strip of both matrices; otherwise two neighbours among the strips of all the
// matrices.
struct Gemm {
  QuantFormat format;
  Precision precision = Precision::kFull;
  KernelChoice choice;
  PackedMatrix matrices[kMaxFusedMatrices];
  int matrix_count = 0;
  int pairs = 0;
  int tokens = 0;
  Passes passes;  // optional, for one matrix or a gated pair; not for wgmma or cuBLASLt
  Inputs inputs;
  Preparer preparer = Preparer::kEarlierKernel;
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

  // Whether the stored scales are all that a kernel needs, one for each unit.
  constexpr bool has_plain_scales() const {
    return format.is_plain() && format.group_size % kUnitColumns == 0 &&
           choice.type == GemmType::k16Bit;
  }
  constexpr int tiles() const { return matrices[0].tiles; }
};

inline constexpr int kPairRows = 2 * kStripRows;

constexpr bool MultipliesInBf16(Codec codec) { return codec == Codec::kBf16; }

void LaunchPrepareOperands(const Queue& queue, const Gemm& gemm);

// The memory through which the blocks of one launch work together. All counts are zero between
// launches.
struct SplitKWorkspace {
  // Split-K: blocks that share the columns leave their partial sums here, and the last one adds
  // them.
  float* sums = nullptr;
  unsigned* arrivals = nullptr;  // [multiprocessors]
  unsigned* latch = nullptr;     // [kLatchCounts], for Preparer::kFirstBlocks
};

inline constexpr int kLatchCounts = 3;

// The fused kernels are compiled in units, which build in parallel. Each function launches the
// kernel of gemm.choice if the GEMM's decoder belongs to the unit (see kBuildUnitOf), and otherwise
// does nothing.
inline constexpr int kMmaBuildUnits = 4;
inline constexpr int kHopperBuildUnits = 2;

// Queues LaunchPrepareOperands first, where the kernel needs that.
template <int BuildUnit>
void LaunchSmallBatchGemm(const Queue& queue, const Gemm& gemm, const SplitKWorkspace& workspace);
// The tiled and the Hopper kernel need their operands prepared.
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
  uint16_t* weights = nullptr;  // [pairs * kPairRows][tiles * kTileColumns], without row factors
  float* sums = nullptr;        // [tokens][pairs * kPairRows]
};

void LaunchDequantizeSlice(const Queue& queue, const Gemm& gemm, const CublasSlice& slice);
void LaunchCublasEpilogue(const Queue& queue, const Gemm& gemm, const CublasSlice& slice);

}  // namespace bitsift::gpu
