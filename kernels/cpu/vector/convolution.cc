// The causal convolution. Its state is [taps - 1][channels], oldest first, with the channels padded
// to whole pieces.

#include <algorithm>

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// No piece of the state crosses a frame.
constexpr int kConvPiece = 64;
static_assert(kStateFrame % kConvPiece == 0 && kConvTileChannels % kConvPiece == 0);

constexpr float kZeroPiece[kConvPiece] = {};

// Some channels of one token's input.
struct ConvRow {
  const float* inputs;
  const float* gates;  // optional

  [[gnu::always_inline]] Floats At(int64_t i, int64_t left) const {
    const Floats input = LoadUpTo(inputs + i, left);
    return gates != nullptr ? input * LoadUpTo(gates + i, left) : input;
  }
};

ConvRow InputRow(const CausalConvOp& op, int64_t token, int first_channel) {
  const int64_t offset = token * op.stride + first_channel;
  return {op.input + offset, op.input_gates != nullptr ? op.input_gates + offset : nullptr};
}

// `rows` has one for each tap, and ends with the token's own.
void ConvolveToken(const CausalConvOp& op, int64_t token, int first_channel, int64_t channels,
                   const ConvRow* rows) {
  // Copied, as any store might change the operation for all that the compiler knows.
  const int64_t all_channels = op.shape.channels;
  const int taps = op.shape.taps;
  const bool has_silu = op.activation == Activation::kSilu;
  const float* weights = op.weights + first_channel;
  const float* bias = op.bias != nullptr ? op.bias + first_channel : nullptr;
  const float* gates =
      op.output_gates != nullptr ? op.output_gates + token * op.stride + first_channel : nullptr;
  float* output = op.output + token * all_channels + first_channel;
  const auto convolve = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
    Floats sum = bias != nullptr ? LoadUpTo(bias + i, left) : Floats{};
    for (int64_t tap = 0; tap < taps; ++tap)
      sum = MulAdd(LoadUpTo(weights + tap * all_channels + i, left), rows[tap].At(i, left), sum);
    if (has_silu) sum = Silu(sum);
    if (gates != nullptr) sum *= LoadUpTo(gates + i, left);
    StoreUpTo(sum, output + i, left);
  };
  int64_t i = 0;
  for (; i + kLanes <= channels; i += kLanes) convolve(i, kLanes);
  if (i < channels) convolve(i, channels - i);
}

}  // namespace

void ConvolveStart(const CausalConvOp& op, int sequence, int first_channel) {
  const int kept = op.shape.taps - 1;
  const int padded_channels = op.shape.state_floats() / kept;
  const int start = op.batch.run_starts[sequence];
  const int length = op.batch.run_starts[sequence + 1] - start;
  const int end_channel = std::min(first_channel + kConvTileChannels, op.shape.channels);
  for (int channel = first_channel; channel < end_channel; channel += kConvPiece) {
    const int channels = std::min(kConvPiece, end_channel - channel);
    ConvRow rows[2 * kMaxConvTaps];  // the state's, and then the run's
    for (int row = 0; row < kept; ++row) {
      const float* stored = op.state.Before(op.batch, sequence, row * padded_channels + channel);
      rows[row] = {stored != nullptr ? stored : kZeroPiece, nullptr};
    }
    for (int offset = 0; offset < kept && offset < length; ++offset) {
      rows[kept + offset] = InputRow(op, start + offset, channel);
      ConvolveToken(op, start + offset, channel, channels, rows + offset);
    }
    // In place, a row comes from a later one, which has not been written yet.
    for (int row = 0; row < kept; ++row) {
      float* stored = op.state.After(op.batch, sequence, row * padded_channels + channel);
      if (stored == nullptr) continue;
      const int offset = length - kept + row;
      const ConvRow from = offset < 0 ? rows[kept + offset] : InputRow(op, start + offset, channel);
      for (int i = 0; i < channels; i += kLanes) Store(from.At(i, channels - i), stored + i);
    }
  }
}

void ConvolveLater(const CausalConvOp& op, int token) {
  const int oldest = token - (op.shape.taps - 1);
  if (oldest < op.batch.run_starts[op.batch.token_sequences[token]]) return;
  ConvRow rows[kMaxConvTaps];
  for (int tap = 0; tap < op.shape.taps; ++tap) rows[tap] = InputRow(op, oldest + tap, 0);
  ConvolveToken(op, token, 0, op.shape.channels, rows);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
