// Operations that keep a state of fixed size for each sequence, in place of a KV cache.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/ops/common.h"

namespace bitsift {

// The floats of a state from one multiple of this to the next are neighbours in memory.
inline constexpr int kStateFrame = 4096;

// In the page table of a state that is not to be written.
inline constexpr int32_t kNoStatePage = -1;

// Where an operation's state is. A sequence's whole state is one array of floats, spread over pages
// of the pool that the KV cache uses too, and each operation has a range of that array, in a layout
// of the back end's own.
//
// A sequence's page table lists the pages of its state before its run, and then those that are to
// hold its state after the run. The two lists are equal, or have no page in common, so a snapshot
// takes no copy. Several sequences may read one state. A run from position 0 starts from zeros, and
// reads no page.
struct RecurrentState {
  std::byte* pool = nullptr;
  int64_t page_bytes = 0;  // from one page to the next; a multiple of 16
  int page_floats = 0;     // that a page holds; a multiple of kStateFrame
  int pages = 0;           // in each list. If 0, all runs start at position 0, and keep nothing.
  int first = 0;           // where the operation's range starts; a multiple of kStateFrame

  // Float `index` of the range, before the run of `sequence`. Null if the run starts from zeros.
  [[gnu::always_inline]] constexpr const float* Before(const Batch& batch, int sequence,
                                                       int index) const {
    if (batch.positions[batch.run_starts[sequence]] == 0) return nullptr;
    return Find(batch.pages + batch.page_starts[sequence], first + index);
  }

  // Where that float goes after the run. Null if it is not kept.
  [[gnu::always_inline]] constexpr float* After(const Batch& batch, int sequence, int index) const {
    if (pages == 0) return nullptr;
    return Find(batch.pages + batch.page_starts[sequence] + pages, first + index);
  }

  bool operator==(const RecurrentState&) const = default;

 private:
  [[gnu::always_inline]] constexpr float* Find(const int32_t* list, int index) const {
    const int32_t page = list[index / page_floats];
    if (page == kNoStatePage) return nullptr;
    return reinterpret_cast<float*>(pool + page * page_bytes) + index % page_floats;
  }
};

inline constexpr int kMaxConvTaps = 8;

struct ConvShape {
  int channels = 0;  // a multiple of 8
  int taps = 0;      // from 2 to kMaxConvTaps

  // There is room for the channels of each earlier token to start at a multiple of 64.
  [[gnu::always_inline]] constexpr int64_t state_floats() const {
    return int64_t{taps - 1} * ((channels + int64_t{63}) / 64 * 64);
  }
  bool operator==(const ConvShape&) const = default;
};

// A causal depthwise convolution. With x = input * input gate, which is 0 before position 0,
//   output[t] = activation(bias + sum over i of weights[i] * x[t - taps + 1 + i]) * output gate[t].
// The state is the last taps - 1 of x.
struct CausalConvOp {
  Batch batch;
  ConvShape shape;
  // These three are [tokens][stride], of which the first `channels` are read. The gates are
  // optional.
  const float* input = nullptr;
  const float* input_gates = nullptr;
  const float* output_gates = nullptr;
  int64_t stride = 0;
  const float* weights = nullptr;             // [taps][channels]
  const float* bias = nullptr;                // [channels], optional
  Activation activation = Activation::kNone;  // kNone or kSilu
  RecurrentState state;
  float* output = nullptr;  // [tokens][channels], apart from the inputs

  bool operator==(const CausalConvOp&) const = default;
};

inline constexpr int kMaxRecurrentKeySize = 256;
inline constexpr float kUnitLengthEpsilon = 1e-6F;

// Each head keeps a matrix S of key_size by value_size. For each token, with
// dt = softplus(step + step bias), S first decays by the factor exp(-dt * exp(log rate)). Then:
enum class RecurrenceRule {
  // Gated DeltaNet. q and k are divided by the root of kUnitLengthEpsilon plus their sums of
  // squares.
  //   S += k * sigmoid(strength) * (v - S'k)';  output = S'q / sqrt(key_size)
  kDelta,
  // Mamba-2, whose x, B and C are v, k and q.
  //   S += k * dt * v';  output = S'q + skip * v
  kMamba2,
};

struct RecurrenceShape {
  int heads = 0;       // of values
  int key_heads = 0;   // divides `heads`
  int key_size = 0;    // a multiple of 8, up to kMaxRecurrentKeySize
  int value_size = 0;  // a multiple of 8

  [[gnu::always_inline]] constexpr int64_t key_width() const {
    return int64_t{key_heads} * key_size;
  }
  [[gnu::always_inline]] constexpr int64_t value_width() const {
    return int64_t{heads} * value_size;
  }
  // There is room to cut each matrix into strips of 16 values, none of which crosses a frame.
  [[gnu::always_inline]] constexpr int64_t state_floats() const {
    return int64_t{heads} * ((value_size + int64_t{15}) / 16 * 16) *
           std::bit_ceil<unsigned>(key_size);
  }
  bool operator==(const RecurrenceShape&) const = default;
};

// A linear recurrence over each sequence's tokens. The state is float32.
struct RecurrenceOp {
  Batch batch;
  RecurrenceShape shape;
  RecurrenceRule rule = RecurrenceRule::kDelta;
  // Head i takes key head i % key_heads. Otherwise neighbouring heads share one.
  bool tiled_heads = false;
  // These three are [tokens][stride], and aligned to 16 bytes, as the output is. The operation may
  // overwrite the queries and the keys.
  float* queries = nullptr;       // [key_heads][key_size] in each row
  float* keys = nullptr;          // likewise
  const float* values = nullptr;  // [heads][value_size] in each row
  int64_t stride = 0;             // a multiple of 8
  // These two are [tokens][step_stride], with one float for each head.
  const float* steps = nullptr;
  const float* strengths = nullptr;  // only for kDelta
  int64_t step_stride = 0;
  const float* log_rates = nullptr;    // [heads]
  const float* step_biases = nullptr;  // [heads]
  const float* skips = nullptr;        // [heads], only for kMamba2
  RecurrentState state;
  float* output = nullptr;  // [tokens][heads * value_size]

  [[gnu::always_inline]] constexpr int KeyHeadOf(int head) const {
    return tiled_heads ? head % shape.key_heads : head / (shape.heads / shape.key_heads);
  }
  bool operator==(const RecurrenceOp&) const = default;
};

}  // namespace bitsift
