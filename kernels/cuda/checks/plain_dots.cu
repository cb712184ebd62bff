#include "kernels/cuda/checks/plain_dots.h"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/tiles.cuh"

namespace bitsift::gpu {
namespace {

// A token's values after their norm. The whole warp must make it.
class NormedToken {
 public:
  __device__ NormedToken(const Inputs& inputs, int64_t token)
      : values_(inputs.values +
                (inputs.rows != nullptr ? inputs.rows[token] : token) * inputs.columns),
        norm_(inputs.norm) {
    const auto average = [&](auto of_value) {
      float total = 0;
#pragma unroll 1
      for (int i = threadIdx.x; i < inputs.columns; i += kWarpSize) total += of_value(values_[i]);
      return WarpReduce(total, Sum()) / inputs.columns;
    };
    if (norm_.kind == NormKind::kNone) return;
    if (norm_.kind == NormKind::kLayer) mean_ = average([](float x) { return x; });
    gain_ = rsqrtf(average([&](float x) { return (x - mean_) * (x - mean_); }) + norm_.epsilon);
  }

  __device__ float operator[](int i) const {
    if (norm_.kind == NormKind::kNone) return values_[i];
    return (values_[i] - mean_) * gain_ * norm_.weight[i] +
           (norm_.bias != nullptr ? norm_.bias[i] : 0);
  }

 private:
  const float* values_;
  Norm norm_;
  float mean_ = 0;
  float gain_ = 1;
};

// Norms are squared until the end.
__device__ void AddOctet(const float (&weights)[kOctet], const NormedToken& token,
                         DeviceInputMap map, int first, int columns, Dot& dot) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (first + i >= columns) break;
    const float weight = weights[i];
    const float input = token[map.InputOf(first + i)] * map.ScaleOf(first + i);
    dot.sum += weight * input;
    dot.terms_norm += (weight * input) * (weight * input);
    dot.weights_norm += weight * weight;
    dot.weights_peak = max(dot.weights_peak, fabsf(weight));
    dot.inputs_norm += input * input;
    dot.inputs_peak = max(dot.inputs_peak, fabsf(input));
  }
}

// A block is one warp, and takes one dot product.
template <typename Decoder>
__global__ void PlainDots(PackedMatrix stack, Inputs inputs, Dot* dots) {
  constexpr int kLanesOfATile = 4;
  Dot dot = dots[blockIdx.x];
  const PackedMatrix matrix = stack.Moved(dot.slice * stack.slice_bytes);
  const NormedToken token(inputs, dot.token);
  for (int tile = threadIdx.x / kLanesOfATile; tile < matrix.tiles;
       tile += kWarpSize / kLanesOfATile) {
    VisitRowOctets<Decoder>(matrix, dot.row, tile, threadIdx.x % kLanesOfATile,
                            [&](int column, const float (&weights)[kOctet]) {
                              AddOctet(weights, token, matrix.input_map, column, inputs.columns,
                                       dot);
                            });
  }
  dot.sum = WarpReduce(dot.sum, Sum());
  dot.terms_norm = sqrtf(WarpReduce(dot.terms_norm, Sum()));
  dot.weights_norm = sqrtf(WarpReduce(dot.weights_norm, Sum()));
  dot.inputs_norm = sqrtf(WarpReduce(dot.inputs_norm, Sum()));
  dot.inputs_peak = WarpReduce(dot.inputs_peak, Max());
  // A weight that is subnormal in f16 is rounded as coarsely as the least normal one.
  dot.weights_peak =
      max(WarpReduce(dot.weights_peak, Max()), 0x1p-14f * fabsf(matrix.factors[dot.row]));
  if (threadIdx.x == 0) dots[blockIdx.x] = dot;
}

}  // namespace

void LaunchPlainDots(const Queue& queue, const Weights& stack, Precision precision,
                     const Inputs& inputs, Dot* dots, int count) {
  WithDecoder(stack.format().codec, precision, [&]<typename Decoder>(Decoder) {
    PlainDots<Decoder>
        <<<count, kWarpSize, 0, queue.stream>>>(PackedWeights::Of(&stack), inputs, dots);
  });
}

}  // namespace bitsift::gpu
