// Gated DeltaNet and Mamba-2, token by token, so that no bit depends on where a prompt is cut.
//
// A head's matrix is cut into strips of kStateStripValues values. A strip has a row for each key,
// which is one cache line, so nothing is summed across lanes and no strip depends on another.

#include <algorithm>

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

constexpr int64_t kRowVectors = kStateStripValues / kLanes;
using StateRow = std::array<Floats, kRowVectors>;

// Rows take turns over this many sums, so that four vectors' additions are in flight.
constexpr int kWays = 4 / kRowVectors;

// A strip goes through this many tokens at a time. It stays in the L1 cache with their keys.
constexpr int kBlockTokens = 16;

// Added to every element at every token, where a multiplication would have been. So what decays
// settles near this, and never reaches the subnormal numbers, on which some processors are a
// hundred times slower.
constexpr float kStateFloor = 0x1p-64F;

// What the strips of a head share, for a few tokens.
struct TokenBlock {
  int64_t first;
  int count;
  int next_count;        // the tokens of the run after these
  const float* queries;  // [count][stride]
  const float* keys;
  int64_t stride;
  float decays[kBlockTokens];
  float strengths[kBlockTokens];  // of the update: sigmoid(strength), or dt
};

// The product of a strip and a vector. Every pass sums it in the same order.
class StripProduct {
 public:
  [[gnu::always_inline]] void Add(int way, int64_t vector, Floats state, float factor) {
    sums_[way][vector] = MulAdd(state, Splat(factor), sums_[way][vector]);
  }

  [[gnu::always_inline]] StateRow Total() const {
    StateRow total = sums_[0];
#pragma GCC unroll 4
    for (int way = 1; way < kWays; ++way) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kRowVectors; ++v) total[v] += sums_[way][v];
    }
    return total;
  }

 private:
  StateRow sums_[kWays] = {};
};

StateRow Recall(const float* strip, const float* key, int64_t key_size) {
  StripProduct product;
  for (int64_t first = 0; first < key_size; first += kWays) {
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way, strip += kStateStripValues) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kRowVectors; ++v)
        product.Add(way, v, Load(strip + v * kLanes), key[first + way]);
    }
  }
  return product.Total();
}

struct StripPass {
  const float* from;
  float* to;           // may be `from`
  const float* ahead;  // a strip to prefetch
  int64_t key_size;
};

// Decays the strip, adds key * update', and returns its product with the token's query. If Recalls,
// `recalled` becomes its product with the next token's key.
template <bool Recalls>
[[gnu::always_inline]] inline StateRow Advance(StripPass pass, const TokenBlock& block, int token,
                                               StateRow update, StateRow& recalled) {
  const float* query = block.queries + token * block.stride;
  const float* key = block.keys + token * block.stride;
  const float* next_key = Recalls ? key + block.stride : key;
  const Floats decay = Splat(block.decays[token]);
  StripProduct output;
  StripProduct next;
  for (int64_t first = 0; first < pass.key_size; first += kWays) {
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) {
      const int64_t row = first + way;
      const float key_part = key[row];
      const float query_part = query[row];
      const float next_part = next_key[row];
      FetchToL2(pass.ahead + row * kStateStripValues);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kRowVectors; ++v) {
        const int64_t i = row * kStateStripValues + v * kLanes;
        const Floats state = MulAdd(decay, Load(pass.from + i),
                                    MulAdd(Splat(key_part), update[v], Splat(kStateFloor)));
        Store(state, pass.to + i);
        output.Add(way, v, state, query_part);
        if constexpr (Recalls) next.Add(way, v, state, next_part);
      }
    }
  }
  if constexpr (Recalls) recalled = next.Total();
  return output.Total();
}

// A head's part of a row is too short for the processor to see a stream. Each strip fetches its own
// line of a token's values and outputs, and its share of the query and the key.
[[gnu::always_inline]] inline void FetchToken(const RecurrenceOp& op, int64_t token, int head,
                                              int key_head, int64_t skipped) {
  const int64_t channel = int64_t{head} * op.shape.value_size + skipped;
  FetchToL2(op.values + token * op.stride + channel);
  FetchToL2(op.output + token * op.shape.value_width() + channel);
  const int64_t start = token * op.stride + int64_t{key_head} * op.shape.key_size;
  for (int64_t i = skipped; i < op.shape.key_size; i += op.shape.value_size) {
    FetchToL2(op.queries + start + i);
    FetchToL2(op.keys + start + i);
  }
}

void AdvanceStrip(const RecurrenceOp& op, const TokenBlock& block, int head, int strip,
                  StripPass pass) {
  const bool is_delta = op.rule == RecurrenceRule::kDelta;
  const int64_t skipped = int64_t{strip} * kStateStripValues;
  const int64_t channel = int64_t{head} * op.shape.value_size + skipped;
  const int64_t left = op.shape.value_size - skipped;
  const int key_head = op.KeyHeadOf(head);
  StateRow recalled{};
  if (is_delta) recalled = Recall(pass.from, block.keys, pass.key_size);
  for (int token = 0; token < block.count; ++token, pass.from = pass.to) {
    const float* inputs = op.values + (block.first + token) * op.stride + channel;
    float* outputs = op.output + (block.first + token) * op.shape.value_width() + channel;
    if (token < block.next_count)
      FetchToken(op, block.first + kBlockTokens + token, head, key_head, skipped);
    StateRow values;
    StateRow update;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kRowVectors; ++v) {
      values[v] = LoadUpTo(inputs + v * kLanes, left - v * kLanes);
      update[v] = block.strengths[token] * (values[v] - block.decays[token] * recalled[v]);
    }
    StateRow read = is_delta && token + 1 < block.count
                        ? Advance<true>(pass, block, token, update, recalled)
                        : Advance<false>(pass, block, token, update, recalled);
#pragma GCC unroll 4
    for (int64_t v = 0; v < kRowVectors; ++v) {
      if (!is_delta) read[v] += op.skips[head] * values[v];
      StoreUpTo(read[v], outputs + v * kLanes, left - v * kLanes);
    }
  }
}

void ScaleToLength(const float* from, int64_t size, float length, float* to) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = LoadUpTo(from + i, size - i);
    squares = MulAdd(values, values, squares);
  }
  const float factor = length / __builtin_sqrtf(SumOfLanes(squares) + kUnitLengthEpsilon);
  for (int64_t i = 0; i < size; i += kLanes)
    StoreUpTo(LoadUpTo(from + i, size - i) * factor, to + i, size - i);
}

// Queries and keys are copied to `rows`: in place they are often a multiple of 4 KiB apart, and
// would share a few sets of the cache.
TokenBlock PrepareBlock(const RecurrenceOp& op, int head, int first, int end, float* rows) {
  const int count = std::min(kBlockTokens, end - first);
  const bool is_delta = op.rule == RecurrenceRule::kDelta;
  const int64_t size = op.shape.key_size;
  TokenBlock block{first, count, end - first - count, rows, rows + size, 2 * size, {}, {}};
  for (int64_t token = first; token < first + count; ++token, rows += block.stride) {
    const int64_t offset = token * op.stride + op.KeyHeadOf(head) * size;
    block.decays[token - first] = op.steps[token * op.step_stride + head];
    if (is_delta) {
      block.strengths[token - first] = op.strengths[token * op.step_stride + head];
      ScaleToLength(op.queries + offset, size, 1 / __builtin_sqrtf(size), rows);
      ScaleToLength(op.keys + offset, size, 1, rows + size);
    } else {
      std::memcpy(rows, op.queries + offset, size * sizeof(float));
      std::memcpy(rows + size, op.keys + offset, size * sizeof(float));
    }
  }
  const Floats rate = Exp(Splat(op.log_rates[head]));
  for (int i = 0; i < count; i += kLanes) {
    const Floats steps = Softplus(Load(block.decays + i) + op.step_biases[head]);
    Store(Exp(-steps * rate), block.decays + i);
    Store(is_delta ? Sigmoid(Load(block.strengths + i)) : steps, block.strengths + i);
  }
  return block;
}

}  // namespace

void Recur(const RecurrenceOp& op, const RecurrenceTile& tile, float* scratch) {
  const int head_strips = (op.shape.value_size + kStateStripValues - 1) / kStateStripValues;
  const int all_floats = op.shape.state_floats();
  const int strip_floats = all_floats / (op.shape.heads * head_strips);
  const int start = op.batch.run_starts[tile.sequence];
  const int end = op.batch.run_starts[tile.sequence + 1];
  alignas(kCacheLine) float rows[kBlockTokens * 2 * kMaxRecurrentKeySize];
  for (int first = start; first < end; first += kBlockTokens) {
    const TokenBlock block = PrepareBlock(op, tile.head, first, end, rows);
    for (int strip = tile.first_strip; strip < tile.end_strip; ++strip) {
      const int index = (tile.head * head_strips + strip) * strip_floats;
      float* to = op.state.After(op.batch, tile.sequence, index);
      if (to == nullptr) to = scratch + int64_t{strip} * strip_floats;
      StripPass pass{to, to, to, op.shape.key_size};
      if (first == start) {
        if (const float* stored = op.state.Before(op.batch, tile.sequence, index)) {
          pass.from = stored;
          // The next strip of the sequence is most likely this thread's too.
          if (index + strip_floats < all_floats)
            pass.ahead = op.state.Before(op.batch, tile.sequence, index + strip_floats);
        } else {
          std::memset(to, 0, pass.key_size * sizeof(StateRow));
        }
      }
      AdvanceStrip(op, block, tile.head, strip, pass);
    }
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
