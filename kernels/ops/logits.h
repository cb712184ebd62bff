// What a request may do to its logits, or ask of them, before a token is drawn.
#pragma once

#include <cstdint>

#include "kernels/sampling.h"

namespace bitsift {

inline constexpr int kMaxShortlist = 1024;

// Lists the ids of the `count` highest logits of each row, the lowest ids among equals. If a row
// holds a NaN, its ids are still distinct and in range.
struct ShortlistOp {
  int rows = 0;
  int vocabulary = 0;
  const float* logits = nullptr;  // [rows][vocabulary]
  int count = 0;                  // at most kMaxShortlist, and the vocabulary
  int32_t* ids = nullptr;         // [rows][count], ascending

  bool operator==(const ShortlistOp&) const = default;
};

inline constexpr int32_t kNoMask = -1;

constexpr int MaskWords(int vocabulary) { return (vocabulary + 31) / 32; }

// Makes logit i of a row minus infinity, unless bit i % 32 of word i / 32 of its mask is set.
struct MaskOp {
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;             // [rows][vocabulary]
  const int32_t* row_masks = nullptr;  // [rows], each an index into `masks`, or kNoMask
  const uint32_t* masks = nullptr;     // [any][MaskWords(vocabulary)]

  bool operator==(const MaskOp&) const = default;
};

// Adds to some logits of each row, or to all of them.
struct BiasOp {
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;            // [rows][vocabulary]
  const int32_t* starts = nullptr;    // [rows + 1], optional: indexes into `biases`
  const LogitBias* biases = nullptr;  // a row's have distinct tokens
  const float* offsets = nullptr;     // [rows], in place of `starts` and `biases`: for a whole row

  bool operator==(const BiasOp&) const = default;
};

// Gives the log-softmax of each row of logits at some of its tokens.
struct LogprobsOp {
  int rows = 0;
  int vocabulary = 0;
  const float* logits = nullptr;    // [rows][vocabulary]
  int count = 0;                    // at most kMaxShortlist
  const int32_t* ids = nullptr;     // [rows][count]
  TokenLogprob* results = nullptr;  // [rows][count]

  bool operator==(const LogprobsOp&) const = default;
};

}  // namespace bitsift
