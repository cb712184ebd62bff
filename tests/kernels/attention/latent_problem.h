// Cases of latent attention, and their seeded data.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/kernels/device_data.h"

namespace bitsift {

struct LatentCase {
  std::string name;
  LatentShape shape;
  std::vector<RunCase> runs;
  QuantFormat format = {Codec::kF16, 0};  // of both expansions
  bool interleaved = false;
  QueryScaling query_scaling;
  int64_t page_gap = 0;
  int coarse_tokens = 0;
  int input_bits = 16;
  bool empty_cache = false;  // as in AttentionCase
};

std::vector<LatentCase> LatentCases();
std::vector<LatentCase> ModelSizedLatentCases();

// Earlier steps have filled the cache up to each run's position; its other slots hold NaN. Scores
// have a deviation of about 2, and normed latents and outputs one of under 1.
class LatentProblem {
 public:
  LatentProblem(Backend& backend, const LatentCase& spec);

  const LatentAttentionOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output,
                     int64_t{op_.batch.tokens} * op_.shape.heads * op_.shape.value_size);
  }

 private:
  void SetStep(const std::vector<RunCase>& runs, const std::vector<std::vector<int32_t>>& tables,
               uint64_t seed);

  DeviceData data_;
  std::unique_ptr<Weights> key_expansion_;
  std::unique_ptr<Weights> value_expansion_;
  LatentAttentionOp op_;
};

}  // namespace bitsift
