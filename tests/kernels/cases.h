// The one list of cases. The tests run it on every back end against the reference, and the
// benchmarks time it.
#pragma once

#include <string>
#include <vector>

#include "kernels/operations.h"

namespace bitsift {

struct MatrixCase {
  QuantFormat format;
  int64_t rows = 0;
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
};

struct SampleCase {
  std::string name;
  int rows = 0;
  int vocabulary = 0;
  SamplingSettings settings;  // each row gets a seed of its own
  bool forced = false;
  bool ties = false;  // many logits are equal
};

// Every codec, and each quantized one at other group sizes too.
std::vector<QuantFormat> TestedFormats();

// Small cases with awkward sizes.
std::vector<LinearCase> LinearCases();
std::vector<AttentionCase> AttentionCases();
std::vector<SampleCase> SampleCases();

// The sizes of real models, too slow for the reference.
std::vector<LinearCase> ModelSizedLinearCases();
std::vector<AttentionCase> ModelSizedAttentionCases();
std::vector<SampleCase> ModelSizedSampleCases();

}  // namespace bitsift
