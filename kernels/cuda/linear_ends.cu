// What comes before a matrix multiplication, and what comes after cuBLASLt's.

#include <algorithm>

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bitsift::gpu {
namespace {

// A thread keeps this many values of a token in registers, and reads any others again each pass.
constexpr int kHeldValues = 16;
constexpr int kMaxThreads = 1024;

// A block's view of one token.
class TokenValues {
 public:
  __device__ TokenValues(const float* values, int count) : values_(values), count_(count) {
#pragma unroll
    for (int i = 0; i < kHeldValues; ++i) {
      const int column = threadIdx.x + i * blockDim.x;
      held_[i] = column < count ? values[column] : 0;
    }
  }

  // Calls visit(column, value) for this thread's share.
  template <typename Visitor>
  __device__ void ForEach(Visitor visit) const {
    int column = threadIdx.x;
#pragma unroll
    for (int i = 0; i < kHeldValues; ++i, column += blockDim.x) {
      if (column < count_) visit(column, held_[i]);
    }
    for (; column < count_; column += blockDim.x) visit(column, values_[column]);
  }

 private:
  const float* values_;
  int count_;
  float held_[kHeldValues];
};

// A block prepares a token.
__global__ __launch_bounds__(kMaxThreads) void PrepareOperands(const float* input,
                                                               const int32_t* input_rows,
                                                               int columns, Norm norm, bool bf16,
                                                               Operands operands) {
  const int64_t token = blockIdx.x;
  const TokenValues values(input + (input_rows != nullptr ? input_rows[token] : token) * columns,
                           columns);
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    values.ForEach([&](int, float value) { mean += value; });
    mean = BlockReduce(mean, Sum()) / columns;
  }
  float gain = 1;
  if (norm.kind != NormKind::kNone) {
    float squares = 0;
    values.ForEach([&](int, float value) { squares += (value - mean) * (value - mean); });
    gain = rsqrtf(BlockReduce(squares, Sum()) / columns + norm.epsilon);
  }
  const auto normed = [&](int column, float value) {
    if (norm.kind == NormKind::kNone) return value;
    const float bias = norm.bias != nullptr ? __ldg(norm.bias + column) : 0;
    return (value - mean) * gain * __ldg(norm.weight + column) + bias;
  };

  float peak = 0;
  values.ForEach([&](int column, float value) { peak = max(peak, fabsf(normed(column, value))); });
  // Biased exponents, of which the scale and its inverse both stay normal numbers.
  const int exponent = max((__float_as_int(BlockReduce(peak, Max())) >> 23) - 13, 1);
  const float inverse_scale = __int_as_float((254 - exponent) << 23);
  if (threadIdx.x == 0) operands.scales[token] = __int_as_float(exponent << 23);

  const int padded_columns = RoundUp(columns, kTileColumns);
  uint16_t* output = operands.values + token * padded_columns;
  values.ForEach([&](int column, float value) {
    const float scaled = normed(column, value) * inverse_scale;
    output[column] = bf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(scaled))
                          : __half_as_ushort(__float2half_rn(scaled));
  });
  for (int i = columns + threadIdx.x; i < padded_columns; i += blockDim.x) output[i] = 0;
}

constexpr int kFinishThreads = 256;
constexpr int kFinishTokens = 8;

// A thread finishes a row of both strips of a pair, for a few tokens.
__global__ void FinishSlice(const __grid_constant__ Product product, Slice slice) {
  const int thread = blockIdx.y * kFinishThreads + threadIdx.x;
  const int pair = thread / kStripRows;
  const int row = thread % kStripRows;
  if (pair >= slice.pairs) return;
  const RowPair rows(product, slice.first_pair + pair, row);
  const int first = blockIdx.x * kFinishTokens;
  for (int token = first; token < min(first + kFinishTokens, product.tokens); ++token) {
    const float* sums = slice.sums + (int64_t{token} * slice.pairs + pair) * kPairRows + row;
    rows.Finish(product, token, {sums[0], sums[kStripRows]});
  }
}

}  // namespace

void LaunchPrepareOperands(const Queue& queue, const LinearOp& op, bool bf16,
                           const Operands& operands) {
  const int threads =
      std::min<int64_t>(RoundUp(CeilDiv(op.columns(), kHeldValues), kWarpSize), kMaxThreads);
  PrepareOperands<<<op.tokens, threads, 0, queue.stream>>>(op.input, op.input_rows, op.columns(),
                                                           op.norm, bf16, operands);
}

void LaunchFinishSlice(const Queue& queue, const Product& product, const Slice& slice) {
  const dim3 grid(CeilDiv(product.tokens, kFinishTokens),
                  CeilDiv(slice.pairs * kStripRows, kFinishThreads));
  FinishSlice<<<grid, kFinishThreads, 0, queue.stream>>>(product, slice);
}

}  // namespace bitsift::gpu
