#include "kernels/cpu/instruction_sets.h"

#include <array>
#include <string>

#include "base/status.h"

namespace bitsift::cpu {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512bw {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

std::span<const InstructionSet> InstructionSets() {
  static const std::array sets = {
#ifdef BITSIFT_AVX512
      InstructionSet{"avx512", "AVX-512 VNNI",
                     __builtin_cpu_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni"),
                     &avx512::kKernels},
      InstructionSet{"avx512bw", "AVX-512 without VNNI", __builtin_cpu_supports("x86-64-v4") != 0,
                     &avx512bw::kKernels},
#endif
#ifdef __x86_64__
      InstructionSet{"avx2", "AVX2", __builtin_cpu_supports("x86-64-v3") != 0, &avx2::kKernels},
#endif
      InstructionSet{"portable", "portable kernels", true, &portable::kKernels},
  };
  return sets;
}

absl::StatusOr<InstructionSet> ChooseInstructionSet(std::string_view name) {
  std::string supported;
  for (const InstructionSet& set : InstructionSets()) {
    if (!set.supported) continue;
    if (name.empty() || name == set.name) return set;
    supported.append(supported.empty() ? "" : ", ").append(set.name);
  }
  return Invalid("this processor runs the kernels %s, not \"%s\"", supported, name);
}

}  // namespace bitsift::cpu
