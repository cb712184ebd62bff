#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_sets.h"

namespace bitsift {

// Its results are the same, bit for bit, for any batch and any number of threads.
std::unique_ptr<Backend> CreateCpuBackend(const cpu::InstructionSet& instruction_set, int threads);

}  // namespace bitsift
