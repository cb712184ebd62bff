#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/cpu/kernels.h"

namespace bitsift::cpu {

struct InstructionSet {
  std::string_view name;         // as BITSIFT_CPU_KERNELS takes it
  std::string_view description;  // for people
  bool supported;                // by this processor
  Kernels kernels;
};

// Those in this build, the fastest first.
std::span<const InstructionSet> InstructionSets();

// The one with this name, or the fastest that is supported if the name is empty.
absl::StatusOr<InstructionSet> ChooseInstructionSet(std::string_view name);

}  // namespace bitsift::cpu
