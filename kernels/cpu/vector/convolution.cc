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

// A tile's part of a row is too short for the processor to see a stream.
constexpr int kConvTokensAhead = 2;

// The latest inputs, in a ring.
using ConvWindow = float[kMaxConvTaps][kConvTileChannels];

// The input of `token` goes to row `newest` of the window, and the oldest one is in the next row.
void ConvolveToken(const CausalConvOp& op, int64_t token, int first_channel, int channels,
                   ConvWindow& window, int newest) {
  const int64_t row = token * op.stride + first_channel;
  const int64_t ahead = token + kConvTokensAhead < op.batch.tokens ? kConvTokensAhead : 0;
  for (int64_t i = 0; i < channels; i += kLanes) {
    const int64_t left = channels - i;
    const auto read = [&](const float* rows) {
      FetchToL2(rows + row + ahead * op.stride + i);
      return LoadUpTo(rows + row + i, left);
    };
    Floats input = read(op.input);
    if (op.input_gates != nullptr) input *= read(op.input_gates);
    Store(input, window[newest] + i);
    Floats sum = op.bias != nullptr ? LoadUpTo(op.bias + first_channel + i, left) : Floats{};
    for (int64_t tap = 0, slot = newest; tap < op.shape.taps; ++tap) {
      if (++slot == op.shape.taps) slot = 0;
      const float* weights = op.weights + tap * op.shape.channels + first_channel;
      sum = MulAdd(LoadUpTo(weights + i, left), Load(window[slot] + i), sum);
    }
    if (op.activation == Activation::kSilu) sum = Silu(sum);
    if (op.output_gates != nullptr) sum *= read(op.output_gates);
    StoreUpTo(sum, op.output + token * op.shape.channels + first_channel + i, left);
  }
}

}  // namespace

void Convolve(const CausalConvOp& op, int sequence, int first_channel) {
  const int taps = op.shape.taps;
  const int channels = std::min(kConvTileChannels, op.shape.channels - first_channel);
  const int padded_channels = op.shape.state_floats() / (taps - 1);
  const auto each_piece = [&](const auto& body) {
    for (int row = 0; row < taps - 1; ++row) {
      for (int i = 0; i < channels; i += kConvPiece)
        body(row, i, row * padded_channels + first_channel + i);
    }
  };
  alignas(kCacheLine) ConvWindow window;
  constexpr size_t kPieceBytes = kConvPiece * sizeof(float);
  // The padding of the last piece is copied too, so that all copies have one size.
  each_piece([&](int row, int i, int index) {
    if (const float* stored = op.state.Before(op.batch, sequence, index)) {
      std::memcpy(window[row] + i, stored, kPieceBytes);
    } else {
      std::memset(window[row] + i, 0, kPieceBytes);
    }
  });
  std::memset(window[taps - 1], 0, sizeof(window[0]));
  int next = taps - 1;
  for (int token = op.batch.run_starts[sequence]; token < op.batch.run_starts[sequence + 1];
       ++token) {
    ConvolveToken(op, token, first_channel, channels, window, next);
    if (++next == taps) next = 0;
  }
  each_piece([&](int row, int i, int index) {
    if (float* stored = op.state.After(op.batch, sequence, index))
      std::memcpy(stored, window[(next + 1 + row) % taps] + i, kPieceBytes);
  });
}

}  // namespace bitsift::cpu::BITSIFT_ISA
