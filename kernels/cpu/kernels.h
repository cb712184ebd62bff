// What the CPU back end asks of its vector code, which is compiled once for each instruction set.
//
// An output is summed in an order that depends only on its own token and row, never on the tile,
// batch or thread that it falls in. That is what gives the CPU batch invariance.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/ops/ops.h"
#include "kernels/quant/scale_layout.h"

namespace bitsift::cpu {

inline constexpr int kBlockColumns = kScaleColumns;

// Those whose values, or twice their values, fit an int8.
constexpr bool MultipliesInIntegers(Codec codec) {
  switch (codec) {
    case Codec::kInt2:
    case Codec::kInt3:
    case Codec::kInt4:
    case Codec::kInt5:
    case Codec::kInt6:
    case Codec::kInt8:
    case Codec::kInt4Plus4:
    case Codec::kIq2:
    case Codec::kIq4:
    case Codec::kFp4: return true;
    default: return false;
  }
}

// A code is cut into planes, whose widths are the binary digits of its own, the widest for its low
// bits: 6 = 4 + 2. Only a float of whole bytes stays in one piece.
constexpr bool HasPlanes(Codec codec, int bits) {
  return MultipliesInIntegers(codec) || bits % 8 != 0;
}

// A matrix cut into panels of Kernels::panel_rows rows, padded to whole panels and to whole blocks
// of kBlockColumns. A panel is a stream of blocks, and a pack of scales and zero points
// (ScaleLayout). A block interleaves the rows, a unit at a time, so that one load feeds a vector of
// outputs and nothing is summed across lanes.
//
// Without planes, a unit is one code. With them it is a word of four bytes, and a plane of width w
// has w units, one plane after another. A quad is four neighbouring codes, one in each byte of a
// word: quad q lies in its plane's unit q * w / 8, from bit q * w % 8 of each byte.
//
// kInt4Plus4's stream holds its upper plane. The lower one is a second stream.
struct PanelMatrix {
  Codec codec;
  int64_t rows;
  int64_t columns;
  int64_t blocks;  // in a row
  ScaleLayout scale_layout;
  int64_t panel_count;  // in a slice
  int64_t panel_bytes;
  int64_t lower_panel_bytes;
  const std::byte* panels;        // [slices][panel_count]
  const std::byte* lower_panels;  // [slices][panel_count]
  const std::byte* scale_packs;   // [slices][panel_count]
  const float* row_factors;       // [slices][padded rows]
};

// 32 inputs of one token, rounded to multiples of `scale`. The sums take a bias out of the codes.
struct InputBlock {
  static constexpr int kBias = 128;

  std::array<int8_t, kBlockColumns> values;
  float scale;
  // Of all the values, and of the first 16.
  int32_t minus_bias_sum;  // times -kBias
  int32_t minus_bias_half_sum;
  float scaled_sum;  // times `scale`
  float scaled_half_sum;
};

// A GEMM takes this many blocks at a time through all its tokens, so that the weights stay in
// the L1 cache. Inputs lie in that order, as one stream.
inline constexpr int64_t kRunBlocks = 16;

// Inputs as the integer kernels read them. An outlier would leave the rest of its block few bits,
// so such a block has a second one, of what its rounding left out.
struct IntegerInputs {
  InputBlock* blocks;        // [runs][tokens][kRunBlocks]
  InputBlock* remainders;    // shaped like `blocks`, but set only for blocks with an outlier
  uint32_t* outlier_blocks;  // [runs][tokens], a bit for each block
  int64_t tokens;

  // The inputs from a later run and token on.
  [[gnu::always_inline]] constexpr IntegerInputs From(int64_t run, int64_t token) const {
    const int64_t skipped = run * tokens + token;
    return {blocks + skipped * kRunBlocks, remainders + skipped * kRunBlocks,
            outlier_blocks + skipped, tokens};
  }
};

// Inputs as the kernels read them, zero in the padding of a block.
struct PreparedInputs {
  float* floats;           // [tokens][blocks * kBlockColumns], for a float codec or an input map
  IntegerInputs integers;  // for an integer codec
  // With LinearOp::input_bits of 16, each token is two in `integers`: its rounding and the
  // remainder.
  bool split;
};

// One token's input, on its way into a GEMM.
struct InputWork {
  const LinearOp* op;
  int token;
  const int32_t* order;  // as in InputMap, or null
  const float* scales;
  PreparedInputs prepared;
};

// A panel, counted through all slices, times a run of tokens.
struct PanelGemm {
  const PanelMatrix& matrix;
  int64_t panel;
  int tokens;
  void* results;  // [tokens][panel rows] aligned floats, before the row factors
};

// The only kernel that multiplies bytes. Instruction sets that differ only in how they do that
// share all the others.
using IntegerGemm = void(const PanelGemm& gemm, Precision precision, const IntegerInputs& inputs);

struct LinearWork {
  const LinearOp* op;
  IntegerGemm* multiply_integers;
  std::array<const PanelMatrix*, kMaxFusedMatrices> matrices;
  std::array<PreparedInputs, kMaxFusedMatrices> inputs;  // shared, where input maps are equal
  int64_t output_width;
  int64_t blocks;
};

// The most tokens that go through a panel at once. Their inputs should stay in the L2 cache.
inline constexpr int kTokensPerPass = 96;

struct LinearTile {
  int matrix;  // of a gated pair, the first
  int64_t panel;
  int64_t first_row;  // the matrix's, among all rows of the operation
  int first_token;
  int tokens;
  int coarse_tokens;  // the first of the tokens
  int slice;
};

// Among the rows of one panel of a RescoreOp, for one token. A NaN counts as infinity.
struct PanelBound {
  float best;   // the highest output by the scan
  float reach;  // the highest that rescoring could give
};

// Over the inputs of a group of columns that share a scale.
struct GroupSums {
  float squares;
  float dither;  // each input times DitherOf its column; 0 for an upper plane
};

struct BoundWork {
  const PanelMatrix* matrix;  // that was scanned
  const GroupSums* groups;
  const float* outputs;
  float scale;         // of the outputs
  float error_bound;   // as RescoreOp gives it
  PanelBound* bounds;  // [panels], the result
};

// Attention, or latent attention as attention to one KV head.
struct AttentionWork {
  const AttentionOp* op;
  // If not 0, the cache holds one vector for each token. It is the key, and this many of its first
  // elements are the value.
  int latent_size;

  [[gnu::always_inline]] constexpr int64_t value_size() const {
    return latent_size > 0 ? latent_size : op->shape.head_size;
  }
};

// The query heads that share one KV head are numbered token by token within a run. A tile is some
// neighbours, which read each key and value from memory once. They go through the registers in
// blocks of up to this many.
inline constexpr int kBlockQueries = 6;

// Chunks end at multiples of this for every query, so that its sums do not depend on its tile.
inline constexpr int kChunkPositions = 256;

// The floats in a partial result of split-KV, which is one query's softmax over one chunk: its best
// score, its total and its sums.
[[gnu::always_inline]] constexpr int64_t PartialFloats(int64_t value_size) {
  return value_size + 2;
}

// A tile's scratch row has this many floats for each query. For latents, a chunk of keys follows.
inline constexpr int64_t kMostKeySize = kMaxLatentSize + kMaxLatentRopeSize;
inline constexpr int64_t kQueryFloats =
    kMostKeySize + kChunkPositions + int64_t{2} * kMaxHeadSize + 16;

struct AttentionTile {
  int sequence;
  int kv_head;
  int first_query;
  int queries;
  int start;  // of the positions, at the start of a page
  int end;
  float*
      partials;  // [chunks][queries][PartialFloats], if threads share the positions; otherwise null
};

inline constexpr int kConvTileChannels = 256;

// A strip of a recurrent state has this many of a head's values, for all its keys.
inline constexpr int kStateStripValues = 16;

struct RecurrenceTile {
  int sequence;
  int head;
  int first_strip;  // among the head's
  int end_strip;
};

// Scratch rows are padded to a multiple of this many floats.
inline constexpr int kScratchQuantum = 64;

inline constexpr int kMostPanelRows = 32;

struct Kernels {
  int panel_rows;

  // Norms, maps and quantizes. `row` is scratch for the input's padded length.
  void (*prepare_input)(const InputWork& work, int64_t columns, float* row);
  void (*multiply)(const LinearWork& work, const LinearTile& tile);
  IntegerGemm* multiply_integers;  // for LinearWork
  void (*bound_panel)(const BoundWork* works, int tokens, int64_t panel);

  int64_t (*kv_page_bytes)(const AttentionShape& shape);
  // Norms and rotates one token's heads, and writes its keys and values.
  void (*prepare_heads)(const AttentionOp& op, int token);
  // Writes the tile's partials if it has any, and otherwise its outputs.
  void (*attend)(const AttentionWork& work, const AttentionTile& tile, float* row);
  void (*merge_partials)(const AttentionWork& work, const AttentionTile& tile, float* row);
  int64_t (*latent_page_bytes)(const LatentShape& shape);
  // Norms one token's latent, rotates its rotary key and queries, and writes to the cache.
  void (*prepare_latent)(const LatentAttentionOp& op, int token);

  void (*add_normed)(const AddNormedOp& op, int token);
  void (*soft_cap)(const SoftCapOp& op);

  // `scratch` holds the padded vocabulary.
  void (*shortlist)(const ShortlistOp& op, int row, float* scratch);
  void (*logprobs)(const LogprobsOp& op, int row, float* scratch);
  SampleResult (*sample)(const SampleOp& op, int row, float* scratch);

  void (*gate)(const GateOp& op, int token);
  // The group that starts at the token's value `first`.
  void (*gated_norm)(const GatedNormOp& op, int token, int64_t first);

  // For up to kConvTileChannels channels, the tokens of a run that need its state, and the new
  // state.
  void (*convolve_start)(const CausalConvOp& op, int sequence, int first_channel);
  // Nothing, if the token is one of those.
  void (*convolve_later)(const CausalConvOp& op, int token);
  // `scratch` holds a head's state.
  void (*recur)(const RecurrenceOp& op, const RecurrenceTile& tile, float* scratch);
};

}  // namespace bitsift::cpu
