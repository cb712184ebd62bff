// A linear operation as the kernels see it, and the kernels that it is made of.
#pragma once

#include "kernels/cuda/packed_weights.h"

namespace bitsift::gpu {

// Normed inputs in the operand type. Each token is divided by a power of two that brings its
// largest value just under 2^14, so no outlier overflows f16 and no quiet token underflows it.
struct Operands {
  uint16_t* values = nullptr;  // [tokens][tiles * kTileColumns], padded with zeros
  float* scales = nullptr;     // [tokens]: those powers of two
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
  int most_tokens = 0;  // a result of FusedBlockTokens
};

// Matrices of one format and input map times operands. The unit of work is a pair of strips: if
// `gated`, the same strip of both matrices; otherwise two neighbours among the strips of all the
// matrices.
struct Product {
  QuantFormat format;
  Precision precision = Precision::kFull;
  PackedMatrix matrices[kMaxFusedMatrices];
  int matrix_count = 0;
  int pairs = 0;
  int tokens = 0;
  Passes passes;  // optional, for one matrix or a gated pair; only the fused kernel takes them
  Operands operands;
  const float* bias = nullptr;  // [all rows], optional
  Activation activation = Activation::kNone;
  bool gated = false;
  bool accumulate = false;
  float scale = 1;
  const float* gates = nullptr;  // shaped like `output`, optional: multiplies each result
  float* output = nullptr;       // [tokens][output_stride]
  int64_t output_stride = 0;

  constexpr int tiles() const { return matrices[0].tiles; }
};

inline constexpr int kPairRows = 2 * kStripRows;

inline bool MultipliesInBf16(Codec codec) { return codec == Codec::kBf16; }

// Reads the input, input rows and norm of `op`, and fills the product's operands.
void LaunchPrepareOperands(const Queue& queue, const LinearOp& op, const Product& product);

// Where blocks that share the columns of a product leave their sums for the last of them.
struct SplitScratch {
  float* sums = nullptr;
  unsigned* arrivals = nullptr;  // [multiprocessors], all zero between launches
};

// The tokens that a block of the fused kernel takes, in a product of this many.
int FusedBlockTokens(int tokens);

int64_t SplitScratchFloats(const Queue& queue, int tokens);

// Lets the fused kernels have their shared memory on the current device. Fails with
// cudaErrorNoKernelImageForDevice if the build has no code for it.
cudaError_t ConfigureFusedLinear();

void LaunchFusedLinear(const Queue& queue, const Product& product, const SplitScratch& scratch);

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
