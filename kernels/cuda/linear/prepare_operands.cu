// What comes before a GEMM: the norm of its inputs, and their rounding to the operand type.

#include <cuda_fp8.h>

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace bitsift::gpu {
namespace {

// This file is compiled for every architecture of the build, so each has its own value.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(BITSIFT_HOPPER_GEMM)
__device__ LoadedCode loaded_code = {90, true};
#elif defined(__CUDA_ARCH__)
__device__ LoadedCode loaded_code = {__CUDA_ARCH__ / 10, false};
#else
__device__ LoadedCode loaded_code;
#endif

constexpr int kMaxThreads = 1024;

// Four neighbouring values of a row, with zeros past its end. Real models have aligned rows.
__device__ float4 LoadQuad(const float* row, int column, int columns) {
  if (column + 4 <= columns && reinterpret_cast<uintptr_t>(row) % sizeof(float4) == 0) {
    return *reinterpret_cast<const float4*>(row + column);
  }
  const auto at = [&](int i) { return column + i < columns ? row[column + i] : 0; };
  return {at(0), at(1), at(2), at(3)};
}

template <typename Function>
__device__ float4 Map(float4 a, float4 b, Function function) {
  return {function(a.x, b.x), function(a.y, b.y), function(a.z, b.z), function(a.w, b.w)};
}

// A token's values, of which each thread of a block takes some quads. Later passes over them find
// them in the L1 cache.
struct Token {
  const float* values;
  int columns;
  Norm norm;
  DeviceInputMap map;
  const uint16_t* narrow = nullptr;  // in place of `values`, with their scales
  const float* narrow_scales = nullptr;
  float mean = 0;

  __device__ float4 LoadValues(int column) const {
    if (narrow == nullptr) return Load(values, column);
    if (column >= columns) return {};
    const uint2 pairs = *reinterpret_cast<const uint2*>(narrow + column);
    const float scale = narrow_scales[column / NarrowRows::kBlock];
    const float2 low = Widen<__half>(pairs.x);
    const float2 high = Widen<__half>(pairs.y);
    return {low.x * scale, low.y * scale, high.x * scale, high.y * scale};
  }

  // The values of a vector over the inputs, for four columns.
  __device__ float4 Load(const float* vector, int column) const {
    if (map.order == nullptr) return LoadQuad(vector, column, columns);
    const auto at = [&](int i) { return column + i < columns ? vector[map.order[column + i]] : 0; };
    return {at(0), at(1), at(2), at(3)};
  }

  __device__ float4 Scaled(float4 quad, int column) const {
    return map.scales != nullptr ? Times(quad, LoadQuad(map.scales, column, columns)) : quad;
  }

  template <typename Visitor>
  __device__ void ForEachQuad(int end, Visitor visit) const {
#pragma unroll 1
    for (int column = 4 * threadIdx.x; column < end; column += 4 * blockDim.x) visit(column);
  }

  __device__ float4 Centered(int column) const {
    const float4 x = LoadValues(column);
    if (norm.kind != NormKind::kLayer) return x;
    const auto center = [&](float value, int i) { return column + i < columns ? value - mean : 0; };
    return {center(x.x, 0), center(x.y, 1), center(x.z, 2), center(x.w, 3)};
  }

  __device__ float4 Weighted(float4 centered, int column) const {
    return Scaled(
        norm.kind == NormKind::kNone ? centered : Times(centered, Load(norm.weight, column)),
        column);
  }

  __device__ float4 Bias(int column) const {
    const bool present = norm.kind != NormKind::kNone && norm.bias != nullptr;
    return present ? Scaled(Load(norm.bias, column), column) : float4{};
  }
};

__device__ void StoreQuad(const Gemm& gemm, int token, int column, float4 x) {
  const auto word = [&](int first) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(gemm.operands.values + OperandOffset(gemm, token, first));
  };
  const GemmType type = gemm.choice.type;
  if (type == GemmType::k16Bit) {
    const bool bf16 = MultipliesInBf16(gemm.format.codec);
    const uint2 pairs = {NarrowPair(x.x, x.y, bf16), NarrowPair(x.z, x.w, bf16)};
    if (gemm.choice.kernel != GemmKernel::kHopper) {
      reinterpret_cast<uint2&>(word(column)) = pairs;
      return;
    }
    word(column) = pairs.x;
    word(column + 2) = pairs.y;
  } else if (type == GemmType::kFp8) {
    word(column) = __nv_fp8x4_e4m3(x).__x;
  } else {
    const auto two = [](float a, float b) {
      return __byte_perm(__float2int_rn(a), __float2int_rn(b), 0x40);
    };
    word(column) = __byte_perm(two(x.x, x.y), two(x.z, x.w), 0x5410);
  }
}

// The input map of the slice that this block's token goes through.
__device__ DeviceInputMap MapOfToken(const Gemm& gemm) {
  const PackedMatrix& matrix = gemm.matrices[0];
  if (matrix.input_map.empty() || gemm.passes.list == nullptr) return matrix.input_map;
  __shared__ int64_t offset;
  for (int i = threadIdx.x; i < PassCount(gemm, 0); i += blockDim.x) {
    const Pass& pass = gemm.passes.list[i];
    if (blockIdx.x - pass.first_token < pass.tokens) offset = pass.offsets[0];
  }
  __syncthreads();
  return matrix.Moved(offset).input_map;
}

// A block prepares a token.
__global__ __launch_bounds__(kMaxThreads) void PrepareOperands(const __grid_constant__ Gemm gemm) {
  AwaitEarlierKernels();
  const int columns = gemm.inputs.columns;
  const Norm& norm = gemm.inputs.norm;
  Token token{InputOf(gemm.inputs, blockIdx.x), columns, norm, MapOfToken(gemm)};
  if (gemm.inputs.are_narrow) {
    const NarrowRows rows(gemm.inputs.values, gemm.tokens, columns);
    token.narrow = rows.values + int64_t{blockIdx.x} * columns;
    token.narrow_scales = rows.scales + int64_t{blockIdx.x} * (columns / NarrowRows::kBlock);
  }
  if (norm.kind == NormKind::kLayer) {
    float sum = 0;
    token.ForEachQuad(columns, [&](int column) {
      const float4 x = token.Centered(column);
      sum += (x.x + x.y) + (x.z + x.w);
    });
    token.mean = BlockReduce(sum, Sum()) / columns;
  }

  float squares = 0;
  float peak = 0;
  float bias_peak = 0;
  token.ForEachQuad(columns, [&](int column) {
    const float4 x = token.Centered(column);
    squares += (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w);
    peak = max(peak, Peak(token.Weighted(x, column)));
    bias_peak = max(bias_peak, Peak(token.Bias(column)));
  });
  squares = BlockReduce(squares, Sum());
  const float gain = norm.kind == NormKind::kNone ? 1 : rsqrtf(squares / columns + norm.epsilon);
  const TokenScale scale(BlockReduce(peak * gain + bias_peak, Max()), gemm.choice.type);
  // An integer has no NaN, so the scale carries it to the outputs.
  if (threadIdx.x == 0) gemm.operands.scales[blockIdx.x] = isnan(squares) ? squares : scale.scale;

  token.ForEachQuad(gemm.operand_tiles() * kTileColumns, [&](int column) {
    StoreQuad(gemm, blockIdx.x, column,
              Map(token.Weighted(token.Centered(column), column), token.Bias(column),
                  [&](float value, float bias) { return (value * gain + bias) * scale.inverse; }));
  });
}

}  // namespace

void LaunchPrepareOperands(const Queue& queue, const Gemm& gemm) {
  // Few tokens cannot fill the device, so each is spread over as many threads as it has quads. With
  // more, a thread takes several, and less of its work is the block's reductions.
  const int filling = CeilDiv(2 * gemm.tokens, queue.multiprocessors);
  const int quads = queue.options.deterministic ? 1 : std::min(filling, 4);
  const int threads =
      std::min<int64_t>(RoundUp(CeilDiv(gemm.inputs.columns, 4 * quads), kWarpSize), kMaxThreads);
  Launch(queue, {dim3(gemm.tokens), dim3(threads)}, PrepareOperands, gemm);
}

cudaError_t FindLoadedCode(LoadedCode* code) {
  return cudaMemcpyFromSymbol(code, loaded_code, sizeof(*code));
}

}  // namespace bitsift::gpu
