// The causal convolution. Its state is [taps - 1][padded channels], oldest first.
//
// A thread takes one channel through a tile of a run's tokens. The first tile of a run is the only
// one that reads the state, so it also writes the new one, from the run's last inputs.

#include "kernels/cuda/device/gates.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

constexpr int kConvThreads = 128;
constexpr int kConvTileTokens = 16;

// Arrays of earlier inputs have this many places. A convolution uses the last taps - 1.
constexpr int kHistory = kMaxConvTaps - 1;
static_assert(kHistory <= kConvTileTokens);

// The two are multiplied only once all loads have been issued.
struct GatedInput {
  float input = 0;
  float gate = 1;

  __device__ float Product() const { return __fmul_rn(input, gate); }
};

// One channel of one sequence's run. Offsets count tokens from the start of the run.
class ChannelRun {
 public:
  __device__ ChannelRun(const CausalConvOp& op, int sequence, int channel)
      : start(op.batch.run_starts[sequence]),
        length(op.batch.run_starts[sequence + 1] - start),
        op_(op),
        sequence_(sequence),
        channel_(channel) {}

  __device__ float Gate(const float* gates, int offset) const {
    return gates != nullptr ? gates[Place(offset)] : 1;
  }

  __device__ GatedInput Input(int offset) const {
    return {op_.input[Place(offset)], Gate(op_.input_gates, offset)};
  }

  // The inputs before offset `end`, from the run or from the state.
  __device__ void LoadHistory(int end, GatedInput* history) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (i < kMaxConvTaps - op_.shape.taps) continue;
      const int offset = end - kHistory + i;
      if (offset >= 0) {
        history[i] = Input(offset);
      } else if (const float* stored = op_.state.Before(op_.batch, sequence_, IndexOf(offset))) {
        history[i].input = *stored;
      }
    }
  }

  __device__ void StoreState(const GatedInput* history) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (i < kMaxConvTaps - op_.shape.taps) continue;
      if (float* stored = op_.state.After(op_.batch, sequence_, IndexOf(i - kHistory)))
        *stored = history[i].Product();
    }
  }

  const int start;
  const int length;

 private:
  __device__ int64_t Place(int offset) const { return (start + offset) * op_.stride + channel_; }

  // In the state, of the input at a negative offset.
  __device__ int IndexOf(int offset) const {
    const int padded_channels = ConvShape{op_.shape.channels, 2}.state_floats();
    return (op_.shape.taps - 1 + offset) * padded_channels + channel_;
  }

  const CausalConvOp& op_;
  int sequence_;
  int channel_;
};

// The grid is [tiles][channels / kConvThreads]. The first tiles are those that start each run. Tile
// `sequences + i` is the later one, if any, that starts among tokens i * Tokens to (i + 1) *
// Tokens.
template <int Tokens>
__global__ __launch_bounds__(kConvThreads) void Convolve(const __grid_constant__ CausalConvOp op) {
  const int channel = blockIdx.y * kConvThreads + threadIdx.x;
  if (channel >= op.shape.channels) return;
  const int unused_taps = kMaxConvTaps - op.shape.taps;
  float weights[kMaxConvTaps];
#pragma unroll
  for (int i = 0; i < kMaxConvTaps; ++i)
    weights[i] = i >= unused_taps ? op.weights[(i - unused_taps) * op.shape.channels + channel] : 0;
  const float bias = op.bias != nullptr ? op.bias[channel] : 0;
  AwaitEarlierKernels();

  const bool starts_run = Tokens == 1 || blockIdx.x < op.batch.sequences;
  const int token = (blockIdx.x - op.batch.sequences) * Tokens;
  const ChannelRun run(op, starts_run ? blockIdx.x : op.batch.token_sequences[token], channel);
  const int first = starts_run ? 0 : (token - run.start + Tokens - 1) / Tokens * Tokens;
  if (!starts_run && (first == 0 || first >= run.length)) return;

  GatedInput inputs[kHistory + Tokens];
  float output_gates[Tokens];
#pragma unroll
  for (int i = 0; i < Tokens; ++i) {
    const int offset = min(first + i, run.length - 1);
    inputs[kHistory + i] = run.Input(offset);
    output_gates[i] = run.Gate(op.output_gates, offset);
  }
  run.LoadHistory(first, inputs);
  if constexpr (Tokens == 1) {
    run.StoreState(inputs + 1);
  } else if (starts_run) {
    GatedInput last[kHistory];
    run.LoadHistory(run.length, last);
    run.StoreState(last);
  }
#pragma unroll
  for (int i = 0; i < Tokens; ++i) {
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kMaxConvTaps; ++tap) {
      if (tap >= unused_taps) sum = fmaf(weights[tap], inputs[i + tap].Product(), sum);
    }
    if (op.activation == Activation::kSilu) sum = Silu(sum);
    const int64_t row = run.start + first + i;
    if (first + i < run.length)
      op.output[row * op.shape.channels + channel] = sum * output_gates[i];
  }
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const CausalConvOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const CausalConvOp& op) {
  const Batch& batch = op.batch;
  device.Enqueue(batch.tokens, "convolving", [&](const Queue& queue) {
    const int later_tiles =
        batch.longest_run > kConvTileTokens ? CeilDiv(batch.tokens, kConvTileTokens) : 0;
    const dim3 blocks(batch.sequences + later_tiles, CeilDiv(op.shape.channels, kConvThreads));
    Launch(queue, {blocks, kConvThreads},
           batch.longest_run == 1 ? Convolve<1> : Convolve<kConvTileTokens>, op);
  });
}

}  // namespace bitsift::gpu
