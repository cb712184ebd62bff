// A case with seeded data on a back end, ready to run. The data depends only on the case. Making
// one reserves the back end's scratch memory for it.
#pragma once

#include <memory>
#include <vector>

#include "tests/kernels/cases.h"
#include "tests/kernels/device_data.h"

namespace bitsift {

// Weights have a deviation of about 1 / sqrt(columns), so products are the size of the inputs.
// Inputs are integers times a power of two, with 127 in every 32, so they are exact in f16, bf16
// and int8.
class LinearProblem {
 public:
  LinearProblem(Backend& backend, const LinearCase& spec);

  const LinearOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output, op_.tokens * op_.output_width());
  }

 private:
  DeviceData data_;
  std::vector<std::unique_ptr<Weights>> owned_;
  std::vector<const Weights*> weights_;
  LinearOp op_;
};

// Routes are seeded, with weights within [0.2, 0.6).
class ExpertsProblem {
 public:
  ExpertsProblem(Backend& backend, const ExpertsCase& spec,
                 Residence residence = Residence::kDevice);

  const ExpertsOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output, op_.tokens * op_.weights.gate->columns());
  }

 private:
  DeviceData data_;
  std::vector<std::unique_ptr<Weights>> stacks_;
  ExpertsOp op_;
};

// Bit 0 of the seed gives it an order, and bit 1 scales.
InputMap RandomInputMap(int64_t columns, uint64_t seed);

// A seeded stack, whose products are the size of their inputs.
std::vector<QuantMatrix> RandomSlices(QuantFormat format, int count, int64_t rows, int64_t columns,
                                      uint64_t seed);
std::unique_ptr<Weights> PackStack(Backend& backend, const std::vector<QuantMatrix>& slices,
                                   Residence residence = Residence::kDevice);

// [positions][size], as AttentionOp::rope, with seeded angles.
std::vector<float> RandomRope(int positions, int size, uint64_t seed = 2);

// Earlier steps have filled the cache up to each run's position; its other slots hold NaN. Values
// are within [-1, 1].
class AttentionProblem {
 public:
  AttentionProblem(Backend& backend, const AttentionCase& spec);

  const AttentionOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output, int64_t{op_.batch.tokens} * op_.shape.heads * op_.shape.head_size);
  }

 private:
  void SetStep(const std::vector<RunCase>& runs, const std::vector<std::vector<int32_t>>& tables,
               uint64_t seed);

  DeviceData data_;
  AttentionOp op_;
};

// Results are within [-4, 4].
class AddNormedProblem {
 public:
  AddNormedProblem(Backend& backend, const ElementwiseCase& spec);

  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const { return data_.Get(op_.output, op_.tokens * op_.width); }

 private:
  DeviceData data_;
  AddNormedOp op_;
};

std::vector<float> LogitsOf(const SampleCase& spec);

// Each row follows the last token of a sequence of its own, whose history is recorded.
class SampleProblem {
 public:
  SampleProblem(Backend& backend, const SampleCase& spec);

  const SampleOp& op() const { return op_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<SampleResult> Output() const { return data_.Get(op_.results, op_.rows); }

 private:
  DeviceData data_;
  SampleOp op_;
};

}  // namespace bitsift
