// A step's plan as one block of memory, so that one copy takes it to the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "server/model/step_runner.h"

namespace bitsift {

// Pointers into the block on the device.
struct StepInputs {
  Batch batch;
  int32_t* tokens = nullptr;
  int samples = 0;
  const int32_t* sample_tokens = nullptr;
  const SampleRequest* sample_requests = nullptr;
  int64_t bytes = 0;  // of the block
};

// The size of the largest block. It does not depend on limits.pages.
int64_t MaxStepInputBytes(const StepLimits& limits);

// Writes the block to `staging`, for the caller to upload to `device`.
StepInputs StageInputs(const StepPlan& plan, std::byte* staging, std::byte* device);

}  // namespace bitsift
