// The kinds of block that layers are made of, as plain data. Each has a file in blocks/.
//
// `names` are those of modules in a checkpoint, after the layer's prefix and without ".weight" or
// ".bias". Those marked "whole" are a tensor's full name. A name only finds a tensor, and decides
// nothing else. An `output_norm` is used only if the layer's wiring calls for one.
#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/ops/ops.h"

namespace bitsift::model {

// Multi-head or grouped-query attention over a KV cache.
struct AttentionSpec {
  enum class QkNorm { kNone, kEachHead, kAllHeads, kEachHeadUnweighted };
  // One matrix may hold all the queries, then the keys and the values, or those of each head in
  // turn.
  enum class QkvStorage { kSeparate, kConcatenated, kByHead };
  // A gate on the result. With kInQueries, the matrix of queries has each head's query and then as
  // many gates. The last two have a matrix of their own.
  enum class Gate { kNone, kInQueries, kEachValue, kEachHead };
  struct Names {
    std::string_view norm;
    std::vector<std::string_view> qkv;  // three if kSeparate, or else one
    std::string_view query_norm;
    std::string_view key_norm;
    std::string_view gate;
    std::string_view sinks;  // whole
    std::string_view output;
    std::string_view output_norm;

    bool operator==(const Names&) const = default;
  };

  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 1;          // of the scores
  float score_cap = 0;      // 0: none
  int window = 0;           // of a sliding window; 0: none
  std::optional<int> rope;  // an index into ModelSpec::ropes
  QkNorm qk_norm = QkNorm::kNone;
  bool value_norm = false;  // of each head, with no weights
  bool sinks = false;
  bool qkv_bias = false;  // not with a gate
  bool output_bias = false;
  QkvStorage storage = QkvStorage::kSeparate;
  // The rest needs kSeparate.
  Gate gate = Gate::kNone;
  GateFunction gate_function = GateFunction::kSigmoid;
  bool values_from_keys = false;
  // An earlier layer, of the same shape and window, whose keys and values this one reads. It then
  // has none of its own.
  std::optional<int> kv_layer;
  Names names;

  int64_t query_width() const { return int64_t{heads} * head_size; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_size; }
  bool operator==(const AttentionSpec&) const = default;
};

// Multi-head latent attention (MLA).
struct LatentAttentionSpec {
  struct Names {
    std::string_view norm;
    std::string_view query;  // with no `query_rank`
    std::string_view query_latent;
    std::string_view query_norm;
    std::string_view query_expansion;
    std::string_view latent;
    std::string_view latent_norm;
    // These two have a matrix for each head, as LatentAttentionOp takes them. Most checkpoints hold
    // `fused_expansion` instead, which load/stored_forms.cc takes apart.
    std::string_view key_expansion;
    std::string_view value_expansion;
    std::string_view fused_expansion;
    std::string_view output;

    bool operator==(const Names&) const = default;
  };

  LatentShape shape;   // with any KV type
  int query_rank = 0;  // of the normed latent that queries pass through; 0: none
  float epsilon = 0;   // of both latents' norms
  float scale = 1;     // of the scores
  int rope = 0;        // an index into ModelSpec::ropes
  bool interleaved_rope = false;
  Names names;

  bool operator==(const LatentAttentionSpec&) const = default;
};

// Gated DeltaNet.
struct DeltaNetSpec {
  struct Names {
    std::string_view norm;
    std::string_view qkv;
    std::string_view gates;
    std::string_view strengths;
    std::string_view steps;
    // In place of the first two, and of the next two: the parts for each key head in turn.
    std::string_view fused_qkv_and_gates;
    std::string_view fused_strengths_and_steps;
    std::string_view convolution;
    std::string_view log_rates;    // whole
    std::string_view step_biases;  // whole
    std::string_view inner_norm;
    std::string_view output;

    bool operator==(const Names&) const = default;
  };

  RecurrenceShape shape;
  int taps = 0;
  bool tiled_heads = false;  // as in RecurrenceOp
  // Which of the names a checkpoint uses.
  bool fuses_gates = false;
  bool fuses_steps = false;
  Names names;

  bool operator==(const DeltaNetSpec&) const = default;
};

struct Mamba2Spec {
  struct Names {
    std::string_view norm;
    std::string_view input;  // gives the gates, x, B, C and the steps
    std::string_view convolution;
    std::string_view log_rates;    // whole
    std::string_view step_biases;  // whole
    std::string_view skips;        // whole
    std::string_view inner_norm;
    std::string_view output;

    bool operator==(const Names&) const = default;
  };

  RecurrenceShape shape;  // its key heads are Mamba's groups
  int taps = 0;
  bool convolution_bias = false;
  bool bias = false;
  Names names;

  bool operator==(const Mamba2Spec&) const = default;
};

// LFM's short convolution, with a gate on each side. It is as wide as the residual stream.
struct ShortConvSpec {
  struct Names {
    std::string_view norm;
    std::string_view input;  // gives the input gates, the output gates and the inputs
    std::string_view convolution;
    std::string_view output;
    std::string_view output_norm;

    bool operator==(const Names&) const = default;
  };

  ConvShape shape;
  bool bias = false;
  Names names;

  bool operator==(const ShortConvSpec&) const = default;
};

struct MlpSpec {
  struct Names {
    std::string_view norm;
    // If gated, the gate and the up projection, or one matrix that holds both in that order.
    std::vector<std::string_view> input;
    std::string_view output;
    std::string_view output_norm;

    bool operator==(const Names&) const = default;
  };

  int size = 0;  // of the hidden layer
  Activation activation = Activation::kNone;
  bool gated = false;
  bool bias = false;
  Names names;

  bool operator==(const MlpSpec&) const = default;
};

// A mixture of experts, each of which is an MLP.
//
// With Wiring::kSandwich it is Gemma 4's. The router, the experts and the shared expert then each
// read the stream through a norm of their own, and the results of the last two are normed before
// they are added up. Otherwise all read it through `names.norm`.
struct MixtureSpec {
  enum class Storage {
    kEach,        // a tensor for each matrix of each expert
    kStacked,     // one tensor of all the gate and up matrices, and one of all the down matrices
    kTransposed,  // as kStacked, and unless quantized with a row for each input
  };
  struct Names {
    std::string_view norm;
    std::string_view router;
    std::string_view experts;             // comes before the next four
    std::vector<std::string_view> input;  // after an expert's number: gate and up, or only one
    std::string_view output;
    std::string_view stacked_input = "gate_up_proj";
    std::string_view stacked_output = "down_proj";
    std::string_view selection_bias;  // whole
    std::string_view factors;         // whole
    std::string_view shared_gate;
    std::string_view latent_input;
    std::string_view latent_output;
    // With Wiring::kSandwich.
    std::string_view router_norm;  // whole
    std::string_view experts_norm;
    std::string_view output_norm;

    bool operator==(const Names&) const = default;
  };

  int experts = 0;
  int choices = 0;  // experts for each token
  int size = 0;     // of an expert's hidden layer
  Activation activation = Activation::kNone;
  bool gated = true;
  bool bias = false;    // in the router and the experts
  int latent_size = 0;  // if not 0, the experts work between two projections, at this width

  // Routing, as in RouteOp.
  Scoring scoring = Scoring::kSoftmax;
  bool selection_bias = false;
  int groups = 1;
  int chosen_groups = 1;
  bool renormalize = false;
  bool factors = false;  // not with a selection bias
  float logit_scale = 1;
  float logit_cap = 0;  // a soft cap; 0: none
  float scale = 1;      // of the chosen experts' weights

  std::optional<MlpSpec> shared;  // an expert that every token goes to
  bool shared_gate = false;       // its result is multiplied by the sigmoid of one more logit

  Storage storage = Storage::kEach;
  bool interleaved = false;  // in a stacked tensor, the rows of gate and up alternate
  Names names;

  bool operator==(const MixtureSpec&) const = default;
};

// Gates the layer's share of the per-layer embeddings by the residual stream, and adds it to that.
struct PerLayerInputSpec {
  struct Names {
    std::string_view gate;
    std::string_view output;
    std::string_view output_norm;

    bool operator==(const Names&) const = default;
  };

  int index = 0;  // of the share
  Activation activation = Activation::kNone;
  Names names;

  bool operator==(const PerLayerInputSpec&) const = default;
};

// Multiplies the residual stream by a learned number.
struct ScaleSpec {
  std::string_view name;  // whole

  bool operator==(const ScaleSpec&) const = default;
};

// A layer has at most one block that keeps state, or reads another layer's.
using BlockSpec = std::variant<AttentionSpec, LatentAttentionSpec, DeltaNetSpec, Mamba2Spec,
                               ShortConvSpec, MlpSpec, MixtureSpec, PerLayerInputSpec, ScaleSpec>;

}  // namespace bitsift::model
