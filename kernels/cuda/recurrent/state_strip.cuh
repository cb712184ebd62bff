// A recurrent state in registers, and what a token does to it.
//
// A block of two warps holds a strip: 16 of a head's values, for all its keys. A warp has 8 of the
// values, and a lane has two of them for an eighth of the keys. Every rounding is explicit, so that
// the decode and the prefill kernel give the same bits.
#pragma once

#include "kernels/cuda/device/gates.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/ops/recurrent.h"

namespace bitsift::gpu {

inline constexpr int kStripValues = 16;
inline constexpr int kWarpValues = 8;
inline constexpr int kStripThreads = kStripValues / kWarpValues * kWarpSize;
inline constexpr int kValueLanes = kWarpValues / 2;
inline constexpr int kKeyLanes = kWarpSize / kValueLanes;

// Neighbouring lanes have the same keys, which shared memory can broadcast to them.
__device__ inline int KeyLane() { return threadIdx.x % kWarpSize / kValueLanes; }
__device__ inline int ValueLane() { return threadIdx.x % kValueLanes; }

// The whole warp must call it.
__device__ inline float2 SumOverKeyLanes(float2 sums) {
#pragma unroll
  for (int distance = kValueLanes; distance < kWarpSize; distance *= 2) {
    sums.x = __fadd_rn(sums.x, __shfl_xor_sync(kAllLanes, sums.x, distance));
    sums.y = __fadd_rn(sums.y, __shfl_xor_sync(kAllLanes, sums.y, distance));
  }
  return sums;
}

// A lane's part of a vector along the keys: every kKeyLanes-th quad, and zeros past the end.
template <int Quads>
struct KeyPart {
  static constexpr int kAllQuads = Quads * kKeyLanes;

  // Quads of the vector are `stride` quads apart.
  __device__ static KeyPart Load(const float4* vector, int count, int stride = 1) {
    KeyPart part;
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      const int quad = i * kKeyLanes + KeyLane();
      part.quads[i] = quad < count ? vector[quad * stride] : float4{};
    }
    return part;
  }

  __device__ void Store(float4* vector, int count, int stride) const {
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      const int quad = i * kKeyLanes + KeyLane();
      if (quad < count) vector[quad * stride] = quads[i];
    }
  }

  __device__ float Dot(const KeyPart& other) const {
    float even = 0;
    float odd = 0;
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      even = fmaf(quads[i].z, other.quads[i].z, fmaf(quads[i].x, other.quads[i].x, even));
      odd = fmaf(quads[i].w, other.quads[i].w, fmaf(quads[i].y, other.quads[i].y, odd));
    }
    return __fadd_rn(even, odd);
  }

  __device__ void DecayAndAdd(float decay, const KeyPart& key, float update) {
    const auto next = [&](float state, float part) {
      return fmaf(part, update, __fmul_rn(decay, state));
    };
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      quads[i] = {next(quads[i].x, key.quads[i].x), next(quads[i].y, key.quads[i].y),
                  next(quads[i].z, key.quads[i].z), next(quads[i].w, key.quads[i].w)};
    }
  }

  float4 quads[Quads];
};

// What a token does to a head. Queries and keys are used as they come, and their lengths are in
// these factors.
struct alignas(16) TokenFactors {
  float decay;
  float recall;    // of S'k, for kDelta
  float strength;  // of the update
  float read;      // of S'q for kDelta, and of v for kMamba2
};

// The lengths of a token's query and key, as the reciprocals that scale them to 1. The whole warp
// must call it.
template <int Quads>
__device__ float2 InverseLengths(const KeyPart<Quads>& query, const KeyPart<Quads>& key) {
  const float2 squares = SumOverKeyLanes({query.Dot(query), key.Dot(key)});
  return {rsqrtf(__fadd_rn(squares.x, kUnitLengthEpsilon)),
          rsqrtf(__fadd_rn(squares.y, kUnitLengthEpsilon))};
}

template <RecurrenceRule Rule>
__device__ TokenFactors FactorsOf(const RecurrenceOp& op, int token, int head,
                                  float2 inverse_lengths) {
  const int64_t place = token * op.step_stride + head;
  const float strength = Rule == RecurrenceRule::kDelta ? op.strengths[place] : 0;
  const float log_rate = op.log_rates[head];
  const float step = Softplus(__fadd_rn(op.steps[place], op.step_biases[head]));
  const float decay = expf(__fmul_rn(-step, expf(log_rate)));
  if constexpr (Rule == RecurrenceRule::kDelta) {
    return {decay, __fmul_rn(decay, inverse_lengths.y),
            __fmul_rn(Sigmoid(strength), inverse_lengths.y),
            __fmul_rn(inverse_lengths.x, rsqrtf(op.shape.key_size))};
  } else {
    return {decay, 0, step, op.skips[head]};
  }
}

// `product` is S'q.
template <RecurrenceRule Rule>
__device__ float OutputOf(const TokenFactors& factors, float product, float value) {
  return Rule == RecurrenceRule::kDelta ? __fmul_rn(factors.read, product)
                                        : fmaf(factors.read, value, product);
}

// Which strip a block has, from a grid of [strips of a head][heads].
struct StripPlace {
  __device__ explicit StripPlace(const RecurrenceOp& op) {
    const int skipped = blockIdx.x * kStripValues;
    const int padded_keys = 1 << (32 - __clz(op.shape.key_size - 1));
    head = blockIdx.y;
    key_start = op.KeyHeadOf(head) * op.shape.key_size;
    value_start = head * op.shape.value_size + skipped;
    values = min(kStripValues, op.shape.value_size - skipped);
    warp_start = threadIdx.x / kWarpSize * kWarpValues;
    state_index =
        (head * gridDim.x * kStripValues + skipped) * padded_keys + warp_start * op.shape.key_size;
  }

  // A head's last strip may have values for only one warp.
  __device__ bool warp_has_values() const { return warp_start < values; }
  // In the strip, the first of the lane's two values.
  __device__ int lane_start() const { return warp_start + 2 * ValueLane(); }

  int head;
  int key_start;    // in a row of queries or keys
  int value_start;  // in a row of values or outputs
  int values;
  int warp_start;   // among the strip's values
  int state_index;  // of the warp's part
};

// A lane's part of a strip. In memory a warp's part is [2][quads of keys][kValueLanes] quads, so
// that each of its loads is one piece.
template <int Quads>
class LaneState {
 public:
  // Zeros, if `stored` is null.
  __device__ LaneState(const float* stored, int key_size) : quads_(key_size / 4) {
    const auto* from = reinterpret_cast<const float4*>(stored) + ValueLane();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      columns_[i] = KeyPart<Quads>::Load(from + i * quads_ * kValueLanes,
                                         stored != nullptr ? quads_ : 0, kValueLanes);
    }
  }

  // Nothing, if `stored` is null.
  __device__ void Store(float* stored) const {
    if (stored == nullptr) return;
    auto* to = reinterpret_cast<float4*>(stored) + ValueLane();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      columns_[i].Store(to + i * quads_ * kValueLanes, quads_, kValueLanes);
  }

  // The lane's share of the state's product with a query or a key.
  __device__ float2 Times(const KeyPart<Quads>& vector) const {
    return {columns_[0].Dot(vector), columns_[1].Dot(vector)};
  }

  // The whole warp must call it.
  template <RecurrenceRule Rule>
  __device__ void Advance(const KeyPart<Quads>& key, float2 values, const TokenFactors& factors) {
    if constexpr (Rule == RecurrenceRule::kDelta) {
      const float2 recalled = SumOverKeyLanes(Times(key));
      values = {fmaf(-factors.recall, recalled.x, values.x),
                fmaf(-factors.recall, recalled.y, values.y)};
    }
    columns_[0].DecayAndAdd(factors.decay, key, __fmul_rn(factors.strength, values.x));
    columns_[1].DecayAndAdd(factors.decay, key, __fmul_rn(factors.strength, values.y));
  }

 private:
  KeyPart<Quads> columns_[2];
  int quads_;
};

}  // namespace bitsift::gpu
