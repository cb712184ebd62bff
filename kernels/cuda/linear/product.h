// A linear operation as the kernels see it, and the kernels that it is made of.
#pragma once

#include "kernels/cuda/linear/kernel_choice.h"
#include "kernels/cuda/weights/packed_weights.h"

namespace bitsift::gpu {

// Normed inputs in the operand type. In 16 bits, each token is divided by a power of two that
// brings its largest value just under 2^14, so no outlier overflows f16 and no quiet token
// underflows it. In 8 bits, its largest value becomes the type's.
struct Operands {
  std::byte* values = nullptr;  // as OperandOffset says, padded with zeros to whole tiles
  float* scales = nullptr;      // [tokens]: what they were divided by
};

// What operands are made from. The fields are those of LinearOp.
struct Inputs {
  const float* values = nullptr;
  const int32_t* rows = nullptr;
  int columns = 0;
  Norm norm;
};

// Who makes a product's operands.
enum class Preparer {
  kEarlierKernel,
  kEveryBlock,   // of the narrow kernel, for one token, in its own shared memory
  kFirstBlocks,  // of the narrow kernel, a token each, while the others fetch weights
};

// Neighbouring tokens that go through the same slice of a product's stacks.
struct Pass {
  int first_token;
  int tokens;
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
struct Product {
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
  const float* bias = nullptr;  // [all rows], optional
  Activation activation = Activation::kNone;
  bool gated = false;
  bool accumulate = false;
  float scale = 1;
  const float* gates = nullptr;  // shaped like `output`, optional: multiplies each result
  float* output = nullptr;       // [tokens][output_stride]
  int64_t output_stride = 0;

  // Whether the stored scales are all that a kernel needs, one for each unit.
  constexpr bool has_plain_terms() const {
    return format.is_plain() && format.group_size % kUnitColumns == 0 &&
           choice.activations == GemmType::k16Bit;
  }
  constexpr int tiles() const { return matrices[0].tiles; }
};

inline constexpr int kPairRows = 2 * kStripRows;

constexpr bool MultipliesInBf16(Codec codec) { return codec == Codec::kBf16; }

void LaunchPrepareOperands(const Queue& queue, const Product& product);

// How the blocks of one launch work together. All counts are zero between launches.
struct Teamwork {
  // Where blocks that share the columns of a product leave their sums for the last of them.
  float* sums = nullptr;
  unsigned* arrivals = nullptr;  // [multiprocessors]
  unsigned* gate = nullptr;      // [kGateCounts], for Preparer::kFirstBlocks
};

inline constexpr int kGateCounts = 3;

// For products of up to this many tokens.
int64_t TeamworkFloats(const Queue& queue, int64_t tokens);

// Each of these queues LaunchPrepareOperands too, if it needs that.
void LaunchNarrowLinear(const Queue& queue, Product product, const Teamwork& teamwork);
void LaunchWideLinear(const Queue& queue, const Product& product, const Teamwork& teamwork);
void LaunchHopperLinear(const Queue& queue, const Product& product, const Teamwork& teamwork);

// Which of the build's code the current device runs.
struct LoadedCode {
  int architecture = 0;  // that it was compiled for: 80 for sm_80
  bool has_wgmma = false;
};

// Fails if there is none.
cudaError_t FindLoadedCode(LoadedCode* code);

// Some pairs of a product, on their way through a dense matrix multiplication.
struct Slice {
  int first_pair = 0;
  int pairs = 0;
  uint16_t* weights = nullptr;  // [pairs * kPairRows][tiles * kTileColumns], without row factors
  float* sums = nullptr;        // [tokens][pairs * kPairRows]
};

void LaunchDecodeSlice(const Queue& queue, const Product& product, const Slice& slice);
void LaunchFinishSlice(const Queue& queue, const Product& product, const Slice& slice);

}  // namespace bitsift::gpu
