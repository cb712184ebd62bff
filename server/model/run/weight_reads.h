#pragma once

#include <cstdint>

#include "server/model/load/weight_source.h"
#include "server/model/run/step_inputs.h"

namespace bitsift::model {

// Works out on the host how many bytes of packed weights a step needs, each counted once.
class WeightReads {
 public:
  explicit WeightReads(const WeightSource& source);

  // From now on, a scan reads a copy of the head of this size, and not its upper plane.
  void ScanCopy(int64_t bytes) { copy_bytes_ = bytes; }

  // The size of what a scan reads, over that of the head. Either plane needs all the scales.
  double scanned_share() const {
    return copy_bytes_ > 0 ? static_cast<double>(copy_bytes_) / head_bytes_ : 4.5 / 8.5;
  }

  // Only the device learns which experts are chosen, so this takes a step's tokens to choose
  // different ones. For one token it is exact. `tokens` leaves out any padding.
  int64_t OfStep(const StepInputs& inputs, int tokens) const;

  // What a step needs besides, once the device has said how many rows of the head it rescored.
  int64_t OfRescoring(int64_t rows) const;

 private:
  int64_t OfHead(const StepInputs& inputs) const;

  int64_t layer_bytes_ = 0;
  int64_t expert_bytes_ = 0;
  int64_t head_bytes_ = 0;
  int64_t copy_bytes_ = 0;
  int64_t vocabulary_;
  int64_t experts_ = 1;  // in a mixture
  int64_t choices_ = 0;
};

}  // namespace bitsift::model
