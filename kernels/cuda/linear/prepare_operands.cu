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
// A thread of PrepareSimpleOperands has registers for so many.
constexpr int kMostOctets = 4;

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
  float mean = 0;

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
    const float4 x = Load(values, column);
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

// A block prepares a token of floats.
__global__ __launch_bounds__(kMaxThreads) void PrepareOperands(const __grid_constant__ Gemm gemm) {
  AwaitEarlierKernels();
  const int columns = gemm.inputs.columns;
  const Norm& norm = gemm.inputs.norm;
  Token token{InputOf(gemm.inputs, blockIdx.x), columns, norm, MapOfToken(gemm)};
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

struct Octet {
  float4 quads[2];
};

__device__ Octet LoadOctet(const float* from) {
  return {{reinterpret_cast<const float4*>(from)[0], reinterpret_cast<const float4*>(from)[1]}};
}

__device__ Octet LoadNarrowOctet(const NarrowRows& rows, uint64_t index) {
  const uint4 pairs = *reinterpret_cast<const uint4*>(rows.values + index);
  const float scale = rows.scales[index / NarrowRows::kBlock];
  const auto widen = [&](Pair first, Pair second) {
    const float2 low = Widen<__half>(first);
    const float2 high = Widen<__half>(second);
    return float4{low.x * scale, low.y * scale, high.x * scale, high.y * scale};
  };
  return {{widen(pairs.x, pairs.y), widen(pairs.z, pairs.w)}};
}

// Among each four lanes, word i of lane t becomes word t of lane i.
__device__ uint4 Transposed(uint4 words) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = (threadIdx.x & distance) != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? other : low;
    high = is_upper ? high : other;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

// The lanes of a warp call it together, with neighbouring octets. It stores those before `end`.
__device__ void StoreOctet(const Gemm& gemm, int token, int column, int end, const Octet& octet) {
  const auto& [low, high] = octet.quads;
  if (gemm.choice.type != GemmType::k16Bit) {
    if (column >= end) return;
    StoreQuad(gemm, token, column, low);
    return StoreQuad(gemm, token, column + 4, high);
  }
  const bool bf16 = MultipliesInBf16(gemm.format.codec);
  uint4 words = {NarrowPair(low.x, low.y, bf16), NarrowPair(low.z, low.w, bf16),
                 NarrowPair(high.x, high.y, bf16), NarrowPair(high.z, high.w, bf16)};
  if (gemm.choice.kernel == GemmKernel::kHopper) {
    words = Transposed(words);
    column = column / kUnitColumns * kUnitColumns + threadIdx.x % 4 * 2;
  }
  if (column < end)
    *reinterpret_cast<uint4*>(gemm.operands.values + OperandOffset(gemm, token, column)) = words;
}

// The same for simple inputs. A token stays in registers, so it costs one trip to memory.
__global__ __launch_bounds__(kMaxThreads) void PrepareSimpleOperands(
    const __grid_constant__ Gemm gemm) {
  __shared__ float2 of_warps[kMaxThreads / kWarpSize];
  const Inputs& inputs = gemm.inputs;
  const int token = blockIdx.x;
  const bool normed = inputs.norm.kind != NormKind::kNone;
  const auto for_each = [&](int end, auto visit) {
#pragma unroll
    for (int i = 0; i < kMostOctets; ++i) {
      const int column = (i * blockDim.x + threadIdx.x) * kOctet;
      if (column < end) visit(i, column);
    }
  };
  if (normed && token == 0)
    for_each(inputs.columns, [&](int, int column) { PrefetchToL2(inputs.norm.weight + column); });
  AwaitEarlierKernels();

  Octet octets[kMostOctets] = {};
  if (inputs.are_narrow) {
    const NarrowRows rows(inputs.values, gemm.tokens, inputs.columns);
    for_each(inputs.columns, [&](int i, int column) {
      octets[i] = LoadNarrowOctet(rows, int64_t{token} * inputs.columns + column);
    });
  } else {
    const float* values = InputOf(inputs, token);
    for_each(inputs.columns, [&](int i, int column) { octets[i] = LoadOctet(values + column); });
  }
  float squares = 0;
  float peak = 0;
  for_each(inputs.columns, [&](int i, int column) {
    const Octet weights = normed ? LoadOctet(inputs.norm.weight + column) : Octet{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4& x = octets[i].quads[half];
      squares += (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w);
      if (normed) x = Times(x, weights.quads[half]);
      peak = max(peak, Peak(x));
    }
  });
  const float2 totals = SumAndPeak<kMaxThreads / kWarpSize>(of_warps, squares, peak);
  const float gain = normed ? rsqrtf(totals.x / inputs.columns + inputs.norm.epsilon) : 1;
  const TokenScale scale(totals.y * gain, gemm.choice.type);
  if (threadIdx.x == 0) gemm.operands.scales[token] = isnan(totals.x) ? totals.x : scale.scale;

  const int end = gemm.operand_tiles() * kTileColumns;
  for_each(RoundUp(end, kWarpSize * kOctet), [&](int i, int column) {
#pragma unroll
    for (float4& x : octets[i].quads)
      x = Map(x, x, [&](float value, float) { return value * gain * scale.inverse; });
    StoreOctet(gemm, token, column, end, octets[i]);
  });
}

}  // namespace

bool HasSimpleInputs(const Gemm& gemm) {
  const Inputs& inputs = gemm.inputs;
  const auto is_aligned = [](const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
  };
  return gemm.matrices[0].input_map.empty() && inputs.norm.kind != NormKind::kLayer &&
         inputs.norm.bias == nullptr && inputs.columns % kOctet == 0 &&
         inputs.columns <= kMaxThreads * kMostOctets * kOctet && is_aligned(inputs.values) &&
         is_aligned(inputs.norm.weight);
}

void LaunchPrepareOperands(const Queue& queue, const Gemm& gemm) {
  // Few tokens cannot fill the device, so each is spread over as many threads as it has pieces.
  // With more, a thread takes several, and less of its work is the block's reductions.
  const int filling = CeilDiv(2 * gemm.tokens, queue.multiprocessors);
  const int pieces = queue.options.deterministic ? 1 : std::min(filling, kMostOctets);
  const bool is_simple = HasSimpleInputs(gemm);
  CHECK(is_simple || !gemm.inputs.are_narrow);
  const int64_t threads =
      CeilDiv(gemm.operand_tiles() * kTileColumns, (is_simple ? kOctet : 4) * pieces);
  Launch(queue,
         {dim3(gemm.tokens), dim3(std::min<int64_t>(RoundUp(threads, kWarpSize), kMaxThreads))},
         is_simple ? PrepareSimpleOperands : PrepareOperands, gemm);
}

cudaError_t FindLoadedCode(LoadedCode* code) {
  return cudaMemcpyFromSymbol(code, loaded_code, sizeof(*code));
}

}  // namespace bitsift::gpu
