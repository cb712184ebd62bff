// The arguments of the operations that a model is made of. Every pointer is to device memory, and
// every array is dense and row-major. Callers keep sizes within the Limits that they reserved.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/quant/codec.h"
#include "kernels/sampling.h"
#include "kernels/weights.h"

namespace bitsift {

// Tokens in a page of the KV cache.
inline constexpr int kPageTokens = 16;

// The tokens of one step. Each sequence gives a run of tokens at consecutive positions: a chunk of
// its prompt, or the one token that it sampled last. Position p of sequence s lives in slot
// p % kPageTokens of page pages[page_starts[s] + p / kPageTokens]. Sequences may share the full
// pages before their runs.
struct Batch {
  int tokens = 0;
  int sequences = 0;
  int longest_run = 0;                       // the most tokens that one sequence gives
  int longest_context = 0;                   // above every position
  const int32_t* positions = nullptr;        // [tokens]
  const int32_t* token_sequences = nullptr;  // [tokens]
  const int32_t* run_starts = nullptr;       // [sequences + 1], indexes of tokens
  const int32_t* page_starts = nullptr;      // [sequences], indexes into `pages`
  const int32_t* pages = nullptr;
};

// A token id that stands for row `row` of the previous step's samples, which the host has not seen.
constexpr int32_t PendingToken(int32_t row) { return -1 - row; }

// Replaces each pending token by the one that was sampled (0 for kNoToken), and records every token
// in `history`. That is paged like the KV cache, so it follows it through sharing and preemption.
struct RecordTokensOp {
  Batch batch;
  int32_t* tokens = nullptr;  // [batch.tokens]
  const SampleResult* previous = nullptr;
  int32_t* history = nullptr;  // [pages][kPageTokens]
};

// Decodes the chosen rows of a table, and no others.
struct GatherRowsOp {
  const Weights* table = nullptr;
  int count = 0;
  const int32_t* indexes = nullptr;  // [count], each below table->rows()
  bool accumulate = false;           // add to `output`
  float* output = nullptr;           // [count][table->columns()]
  float scale = 1;                   // of the decoded rows
  int coarse_count = 0;              // the first rows, which are decoded at Precision::kCoarse
};

// Decodes the chosen slices of a stack, and no others, in one launch. Each value is what
// QuantMatrix::DecodeRow gives, rounded to the nearest of the output's type.
struct DequantizeOp {
  const Weights* stack = nullptr;
  int count = 0;
  const int32_t* indexes = nullptr;  // [count], in any order, with repeats
  Codec type = Codec::kF32;          // of the output: kF32, kF16 or kBf16
  void* output = nullptr;            // [count][stack->rows()][stack->columns()]
  // Rises by one for each index that names no slice. That part of the output is left as it was.
  int32_t* rejected = nullptr;
};

enum class NormKind { kNone, kRms, kLayer };

struct Norm {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  const float* weight = nullptr;  // [width]
  const float* bias = nullptr;    // [width], optional
};

// Adds the norm of each token's input to its output: the residual connection of a block that is
// normed at its end.
struct AddNormedOp {
  int tokens = 0;
  int64_t width = 0;
  float* input = nullptr;   // [tokens][width]; the operation may overwrite it
  Norm norm;                // kRms, with no bias
  float* output = nullptr;  // [tokens][width], apart from `input`
};

// Replaces each x by cap * tanh(x / cap). Infinities stay, so what was masked is still masked.
struct SoftCapOp {
  int64_t count = 0;
  float* values = nullptr;
  float cap = 0;  // positive
};

// kGelu is x times the normal distribution's integral up to x, which kGeluTanh approximates.
enum class Activation { kNone, kSilu, kGeluTanh, kGelu };

inline constexpr int kMaxFusedMatrices = 3;

// With x = norm(input), and y_i = weights[i] * x + its part of `bias`, gives
//   activation(y_0) * y_1                 if `gated`, for two matrices of one shape,
//   activation(y_0, y_1, ...)             side by side, otherwise.
// The matrices have the same number of columns, and may differ in format and input map.
struct LinearOp {
  int tokens = 0;
  const float* input = nullptr;         // [any][columns]
  const int32_t* input_rows = nullptr;  // [tokens], optional: the rows of `input` to take
  Norm norm;
  std::span<const Weights* const> weights;  // 1 to kMaxFusedMatrices; on the host
  const float* bias = nullptr;              // [all rows], optional
  Activation activation = Activation::kNone;
  bool gated = false;
  bool accumulate = false;  // add to `output`: the residual connection
  float* output = nullptr;  // [tokens][output_width()], apart from `input`
  float scale = 1;          // of the result, before it is added
  int coarse_tokens = 0;    // the first tokens, which read the weights at Precision::kCoarse

  int64_t columns() const { return weights.front()->columns(); }
  int64_t output_width() const {
    int64_t rows = 0;
    for (const Weights* matrix : weights) rows += matrix->rows();
    return gated ? rows / 2 : rows;
  }
};

// A product with the chosen rows of one matrix, which differ from token to token. The outputs of
// all other rows become minus infinity, and their weights are not decoded.
struct ChosenRowsOp {
  LinearOp linear;                  // one matrix; no activation or accumulation
  int most_rows = 0;                // that any token has
  const int32_t* starts = nullptr;  // [linear.tokens + 1], indexes into `rows`
  const int32_t* rows = nullptr;    // each token's, ascending and without repeats
};

// The upper plane of kInt4Plus4 misses a weight by its group's scale times one of the sixteen
// numbers from -7.5 to 7.5. Taken as independent and equally likely, these make the error of a
// row's output sub-Gaussian, with the variance
//
//   21.25 * sum over groups of (scale^2 * sum over the group of input^2).
//
// So it exceeds 6.5 deviations with a probability below exp(-6.5^2 / 2) = 7e-10. This is that
// bound, over the root of the sum.
inline constexpr float kCoarseErrorBound = 6.5F * 4.61F;

inline constexpr int kMaxRescoredTopK = 20;
inline constexpr int kMaxRescoredColumns = 1 << 15;
inline constexpr int kRescoreScratch = 64;

// How many of the highest logits can be drawn, if no penalty applies. 0 stands for all.
constexpr int32_t TopKOf(const SamplingSettings& settings) {
  return settings.temperature == 0 ? 1 : settings.top_k;
}

// Turns logits from the upper plane into logits from both, for every row that could be among a
// token's TopKOf best by kCoarseErrorBound, and perhaps for a few more. All other logits become
// minus infinity, and one that is minus infinity stays so.
struct RescoreOp {
  // One matrix of plain kInt4Plus4, of at most kMaxRescoredColumns; no activation, accumulation or
  // coarse tokens. Its output holds what the same operation gave with all its tokens coarse.
  LinearOp linear;
  const SampleRequest* requests = nullptr;  // [linear.tokens]; TopKOf is 1 to kMaxRescoredTopK
  float* scratch = nullptr;                 // [linear.tokens][kRescoreScratch]
  // Rises by the rows that were read, with those that the back end's layout made it read too.
  uint32_t* rows_read = nullptr;
};

inline constexpr int kMaxShortlist = 1024;

// Lists the ids of the `count` highest logits of each row, the lowest ids among equals. If a row
// holds a NaN, its ids are still distinct and in range.
struct ShortlistOp {
  int rows = 0;
  int vocabulary = 0;
  const float* logits = nullptr;  // [rows][vocabulary]
  int count = 0;                  // at most kMaxShortlist, and the vocabulary
  int32_t* ids = nullptr;         // [rows][count], ascending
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
};

// Adds to some logits of each row, or to all of them.
struct BiasOp {
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;            // [rows][vocabulary]
  const int32_t* starts = nullptr;    // [rows + 1], optional: indexes into `biases`
  const LogitBias* biases = nullptr;  // a row's have distinct tokens
  const float* offsets = nullptr;     // [rows], in place of those two: for all of a row's logits
};

// Gives the log-softmax of each row of logits at some of its tokens.
struct LogprobsOp {
  int rows = 0;
  int vocabulary = 0;
  const float* logits = nullptr;    // [rows][vocabulary]
  int count = 0;                    // at most kMaxShortlist
  const int32_t* ids = nullptr;     // [rows][count]
  TokenLogprob* results = nullptr;  // [rows][count]
};

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;

// The experts that tokens go to.
struct Routes {
  int choices = 0;             // for each token; at most kMaxChosenExperts
  int32_t* experts = nullptr;  // [tokens][choices], distinct for a token
  float* weights = nullptr;    // [tokens][choices]
};

// Chooses each token's experts by their logits, the best first and the lowest among equals, and
// weighs them by the softmax over all. A NaN reaches the weights, and leaves the experts valid.
struct RouteOp {
  int tokens = 0;
  int experts = 0;                // at most kMaxExperts
  const float* logits = nullptr;  // [tokens][experts]
  bool renormalize = false;       // so that a token's weights add up to 1
  Routes routes;
};

// One layer's experts: three stacks with a slice for each. `gate` and `up` have one format, and
// the same input maps.
struct ExpertWeights {
  const Weights* gate = nullptr;
  const Weights* up = nullptr;
  const Weights* down = nullptr;
};

// With x = norm(residual), adds to each token's residual, for each of its experts in order,
//   scale * weight * down * (activation(gate * x) * (up * x)).
// Experts that no token goes to are not read.
struct ExpertsOp {
  int tokens = 0;
  float* residual = nullptr;  // [tokens][weights.gate->columns()]
  Norm norm;
  Routes routes;
  ExpertWeights weights;
  Activation activation = Activation::kNone;
  float scale = 1;
  int coarse_tokens = 0;  // as in LinearOp
};

// With kInt8 and kFp8 (E4M3), each head's key, and its value, is divided by a scale of its own that
// brings its largest magnitude to 127 or 448, and is then rounded to nearest.
enum class KvType { kF16, kF32, kInt8, kFp8 };

constexpr const char* KvTypeName(KvType type) {
  return std::array{"f16", "f32", "int8", "fp8"}[static_cast<size_t>(type)];
}

inline constexpr int kHeadSizeQuantum = 8;
inline constexpr int kMaxHeadSize = 256;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;   // divides `heads`; neighbouring query heads share one
  int head_size = 0;  // a multiple of kHeadSizeQuantum, up to kMaxHeadSize
  KvType kv_type = KvType::kF16;

  int64_t qkv_width() const { return int64_t{heads + 2 * kv_heads} * head_size; }
};

// Evens out the channels of keys before they are rounded for the cache. A rotated key becomes
// (key - mean) / scale, and a rotated query becomes query * scale. That moves all the scores of a
// query by one amount, which the softmax ignores; under a score cap, the means must be zero.
struct KeySmoothing {
  const float* means = nullptr;   // [kv_heads][head_size]
  const float* scales = nullptr;  // the same; both are null for no smoothing
};

// Norms and rotates each head of the queries and keys, writes keys and values to the cache, and
// attends from each token to the positions of its sequence up to its own.
struct AttentionOp {
  Batch batch;
  AttentionShape shape;
  // [tokens][shape.qkv_width()]: queries, keys, values. The operation may overwrite it.
  float* qkv = nullptr;
  Norm query_norm;  // kNone or kRms, with no bias
  Norm key_norm;
  bool norms_span_heads = false;  // all the queries as one vector, and all the keys; or each head
  // [positions][rope_size()], optional: rope_size() / 2 cosines, then as many sines. Element i of a
  // head turns with element i + rope_size() / 2.
  const float* rope = nullptr;
  // LongRoPE's second table, optional, for the tokens whose entry in `short_tokens` is not 0.
  const float* short_rope = nullptr;
  const int32_t* short_tokens = nullptr;  // [tokens]
  int unrotated = 0;    // the last elements of a head, which do not turn; an even number
  float scale = 1;      // of the dot products
  float score_cap = 0;  // if not 0, the scaled products are then capped as by SoftCapOp
  // If not 0, a token sees only this many positions, its own included. Pages that no token of a run
  // sees are not read.
  int window = 0;
  KeySmoothing smoothing;
  // [pages][Backend::KvPageBytes], one layer's. Slots that were never written may hold anything.
  std::byte* cache = nullptr;
  float* output = nullptr;  // [tokens][heads * head_size]

  constexpr int rope_size() const { return shape.head_size - unrotated; }
  // The cosines and sines of a token, which is at this position.
  [[gnu::always_inline]] constexpr const float* RopeRow(int token, int position) const {
    const bool is_short = short_rope != nullptr && short_tokens[token] != 0;
    return (is_short ? short_rope : rope) + int64_t{position} * rope_size();
  }
  constexpr int FirstSeenFrom(int position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }
};

// Picks a token from each row of logits, as kernels/sampling.h says.
struct SampleOp {
  Batch batch;
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;                  // [rows][vocabulary]; penalties may be applied in place
  const int32_t* row_tokens = nullptr;      // [rows]: the token of the batch that each row follows
  const SampleRequest* requests = nullptr;  // [rows]
  const int32_t* history = nullptr;         // as RecordTokensOp left it
  SampleResult* results = nullptr;          // [rows]
};

}  // namespace bitsift
