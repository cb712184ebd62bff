// Neighbouring operations that take fewer kernels, or move fewer bytes, if they run as one.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {

struct Fusion {
  std::span<const Op> ops;
  std::function<void()> run;
  // The last operation's: the only array that they may both read and write.
  std::span<float> output;
  int64_t width = 0;  // of a token's output
};

// The fusion that the list starts with, if there is one. Both arguments must outlive it.
std::optional<Fusion> FindFusion(Device& device, std::span<const Op> ops);

}  // namespace bitsift::gpu
