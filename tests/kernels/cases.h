// The one list of cases. The tests run it on every back end against the reference, and the
// benchmarks time it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/ops/ops.h"

namespace bitsift {

struct MatrixCase {
  QuantFormat format;
  int64_t rows = 0;
  uint64_t input_map = 0;  // the seed of one, as RandomInputMap takes it
};

struct LinearCase {
  std::string name;
  int tokens = 0;
  int64_t columns = 0;
  std::vector<MatrixCase> matrices;
  NormKind norm = NormKind::kNone;
  bool bias = false;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool accumulate = false;
  bool chosen_rows = false;  // through LinearOp::input_rows
  int input_exponent = 0;    // inputs are within twice this power of two
  float scale = 1;
  int coarse_tokens = 0;
  int input_bits = 8;
};

struct ExpertsCase {
  std::string name;
  QuantFormat format;
  int tokens = 0;
  int experts = 0;
  int choices = 0;
  int64_t width = 0;  // of the residual
  int64_t size = 0;   // of an expert's hidden values
  int coarse_tokens = 0;
  bool crowded = false;     // every token goes to the same experts
  bool input_maps = false;  // that differ from expert to expert
  Activation activation = Activation::kSilu;
  bool gated = true;
  std::optional<QuantFormat> up_format;  // if it is not `format`
  bool biases = false;
  bool in_place = true;  // the output is the input
  bool accumulate = true;

  int stacks() const { return gated ? 3 : 2; }
};

struct RunCase {
  int position = 0;  // tokens already in the cache
  int length = 0;
};

struct AttentionCase {
  std::string name;
  AttentionShape shape;
  std::vector<RunCase> runs;
  bool rope = true;
  bool head_norms = false;
  bool norms_span_heads = false;
  int unrotated = 0;
  float score_cap = 0;
  int window = 0;            // the step's page tables start where it does
  bool empty_cache = false;  // no earlier step runs, which would take long under a simulator
  bool smoothed = false;
  bool short_rope = false;  // for some of the tokens
  KvSource source = KvSource::kKeysAndValues;
  int extra_width = 0;
  bool value_norm = false;
  QueryScaling query_scaling;
  bool sinks = false;
  int64_t page_gap = 0;
};

struct ElementwiseCase {
  std::string name;
  int tokens = 0;
  int64_t width = 0;
};

enum class LogitShape {
  kPeaked,  // a few hundred tokens have nearly all the probability
  kBell,    // about normal, with a deviation of 3
  kFlat,    // distinct, but within 0.001 of each other, except for one that is far below
  kEqual,
};

struct SampleCase {
  std::string name;
  int rows = 0;
  int vocabulary = 0;
  SamplingSettings settings;  // each row gets a seed of its own
  bool forced = false;
  bool ties = false;    // many logits are equal
  bool masked = false;  // most logits are minus infinity
  LogitShape shape = LogitShape::kPeaked;
  int history = 20;  // tokens in the shortest sequence
};

// Every codec, and each quantized one at other group sizes too, and every kind of scale and shift.
std::vector<QuantFormat> TestedFormats();

// Small cases with awkward sizes.
std::vector<LinearCase> LinearCases();
std::vector<ExpertsCase> ExpertsCases();
std::vector<AttentionCase> AttentionCases();
std::vector<ElementwiseCase> ElementwiseCases();
std::vector<SampleCase> SampleCases();

// The sizes of real models, too slow for the reference.
std::vector<LinearCase> ModelSizedLinearCases();
std::vector<ExpertsCase> ModelSizedExpertsCases();
std::vector<AttentionCase> ModelSizedAttentionCases();
std::vector<SampleCase> ModelSizedSampleCases();

}  // namespace bitsift
