// The operations around sampling, with their inputs on a back end.
#pragma once

#include <memory>

#include "tests/kernels/device_data.h"

namespace bitsift {

struct RescoreCase {
  std::string name;
  QuantFormat format;  // any but kInt4Plus4 is scanned through a copy
  int64_t rows = 0;
  int64_t columns = 0;
  int top_k = 0;
  int tokens = 1;
};

// In these, settings.top_k is the length of the list.
std::vector<SampleCase> ModelSizedShortlistCases();
std::vector<RescoreCase> ModelSizedRescoreCases();

class ShortlistProblem {
 public:
  ShortlistProblem(Backend& backend, const SampleCase& spec);

  const ShortlistOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<int32_t> Output() const { return data_.Get(op_.ids, int64_t{op_.rows} * op_.count); }

 private:
  DeviceData data_;
  ShortlistOp op_;
};

// Asks for settings.top_k tokens of each row, at random.
class LogprobsProblem {
 public:
  LogprobsProblem(Backend& backend, const SampleCase& spec);

  const LogprobsOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<TokenLogprob> Output() const {
    return data_.Get(op_.results, int64_t{op_.rows} * op_.count);
  }

 private:
  DeviceData data_;
  LogprobsOp op_;
};

// The caller runs op().Scan() before op().
class RescoreProblem {
 public:
  RescoreProblem(Backend& backend, const RescoreCase& spec);

  const RescoreOp& op() const { return op_; }
  std::vector<float> Output() const {
    return data_.Get(op_.linear.output, op_.linear.tokens * op_.linear.output_width());
  }

 private:
  DeviceData data_;
  std::unique_ptr<Weights> matrix_;
  std::unique_ptr<Weights> copy_;
  RescoreOp op_;
};

}  // namespace bitsift
