// Drawing tokens, and the history of tokens that the penalties read.
#pragma once

#include <cstdint>

#include "kernels/ops/common.h"
#include "kernels/sampling.h"

namespace bitsift {

// A token id that stands for row `row` of the previous step's samples, which the host has not seen.
constexpr int32_t PendingToken(int32_t row) { return -1 - row; }

// Replaces each pending token by the one that was sampled (0 for kNoToken), and records every token
// in `history`. The history is paged like a KV cache, so it can be shared and preempted like one.
struct RecordTokensOp {
  Batch batch;
  int32_t* tokens = nullptr;  // [batch.tokens]
  const SampleResult* previous = nullptr;
  int32_t* history = nullptr;  // [pages][kPageTokens]

  bool operator==(const RecordTokensOp&) const = default;
};

// Picks a token from each row of logits, as kernels/sampling.h says. A penalty reads the history
// from position 0, so a row that has one needs the whole page table of its sequence.
struct SampleOp {
  Batch batch;
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;                  // [rows][vocabulary]; penalties may be applied in place
  const int32_t* row_tokens = nullptr;      // [rows]: the token of the batch that each row follows
  const SampleRequest* requests = nullptr;  // [rows]
  const int32_t* history = nullptr;         // as RecordTokensOp left it
  SampleResult* results = nullptr;          // [rows]

  [[gnu::always_inline]] constexpr int DrawIndex(int row) const {
    return batch.positions[row_tokens[row]] + requests[row].draw_offset;
  }
  bool operator==(const SampleOp&) const = default;
};

}  // namespace bitsift
