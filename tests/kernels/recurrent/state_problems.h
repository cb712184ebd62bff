// The operations that keep a state, with seeded data on a back end. A problem takes many steps.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tests/kernels/device_data.h"

namespace bitsift {

inline constexpr int kNoSlot = -1;

// A slot is the pages of one state.
struct StateRun {
  int text;  // a token's inputs depend only on this and on its position
  int position;
  int length;
  int before;  // the slot that is read
  int after;
};

struct StatePoolCase {
  int slots = 0;
  int gap_bytes = 16;  // after each page
  float junk = NAN;    // what the pool holds at first
};

// Each slot's pages are scattered. The operation's range starts inside the second.
class StatePool {
 public:
  StatePool(DeviceData& data, const StatePoolCase& spec, int64_t range_floats);

  // Has no pool and no pages if there are no slots.
  const RecurrentState& state() const { return state_; }
  Batch PutBatch(const std::vector<StateRun>& runs);

  // The operation's range of a slot.
  std::vector<float> Range(int slot) const;
  // Every float of the pool that is in no slot's range.
  std::vector<float> Rest() const;

 private:
  std::vector<float> Floats() const;
  int64_t IndexOf(int slot, int64_t index) const;

  DeviceData& data_;
  int64_t range_floats_;
  RecurrentState state_;
  std::vector<int32_t> pages_;  // [slots][state_.pages]
};

struct ConvCase {
  std::string name;
  ConvShape shape;
  bool gated = false;
  bool biased = false;
  Activation activation = Activation::kSilu;
  int spare_columns = 0;  // in each row of inputs
  StatePoolCase pool;
  std::vector<StateRun> runs;  // of the first step, if any
};

struct RecurrenceCase {
  std::string name;
  RecurrenceShape shape;
  RecurrenceRule rule = RecurrenceRule::kDelta;
  bool tiled_heads = false;
  StatePoolCase pool;
  std::vector<StateRun> runs;  // of the first step, if any
};

std::vector<ConvCase> ConvCases();
std::vector<RecurrenceCase> RecurrenceCases();
std::vector<ConvCase> ModelSizedConvCases();
std::vector<RecurrenceCase> ModelSizedRecurrenceCases();

// Inputs and weights are within [-1, 1].
class ConvProblem {
 public:
  using Case = ConvCase;

  ConvProblem(Backend& backend, const ConvCase& spec);

  // Makes op() a step of these runs, and reserves for it.
  void SetStep(const std::vector<StateRun>& runs);
  const CausalConvOp& op() const { return op_; }
  const StatePool& pool() const { return pool_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output, int64_t{op_.batch.tokens} * op_.shape.channels);
  }

 private:
  DeviceData data_;
  StatePool pool_;
  bool gated_;
  CausalConvOp op_;
};

// Inputs are within [-1, 1]. The first head keeps about 0.98 of its state at each token, and the
// others forget faster, some nearly at once.
class RecurrenceProblem {
 public:
  using Case = RecurrenceCase;

  RecurrenceProblem(Backend& backend, const RecurrenceCase& spec);

  void SetStep(const std::vector<StateRun>& runs);
  const RecurrenceOp& op() const { return op_; }
  const StatePool& pool() const { return pool_; }
  void Run() { data_.backend().Run(op_); }
  std::vector<float> Output() const {
    return data_.Get(op_.output, op_.batch.tokens * op_.shape.value_width());
  }

 private:
  DeviceData data_;
  StatePool pool_;
  RecurrenceOp op_;
};

}  // namespace bitsift
