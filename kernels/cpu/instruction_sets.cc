#include "kernels/cpu/instruction_sets.h"

#include <sys/auxv.h>

#include <string>
#include <vector>

#include "base/status.h"

namespace bitsift::cpu {

// CMakeLists.txt compiles vector/ into these namespaces: all of it, or only the integer GEMM.
namespace avx512bw {
extern const Kernels kKernels;
}
namespace avx512 {
IntegerGemm MultiplyIntegers;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avxvnni {
IntegerGemm MultiplyIntegers;
}
namespace neon {
extern const Kernels kKernels;
}
namespace i8mm {
IntegerGemm MultiplyIntegers;
}
namespace portable {
extern const Kernels kKernels;
}

namespace {

[[maybe_unused]] Kernels WithIntegerGemm(Kernels kernels, IntegerGemm* multiply_integers) {
  kernels.multiply_integers = multiply_integers;
  return kernels;
}

std::vector<InstructionSet> ListInstructionSets() {
  std::vector<InstructionSet> sets;
#ifdef BITSIFT_AVX512
  const bool has_v4 = __builtin_cpu_supports("x86-64-v4");
  sets.push_back({"avx512", "AVX-512 VNNI", has_v4 && __builtin_cpu_supports("avx512vnni"),
                  WithIntegerGemm(avx512bw::kKernels, avx512::MultiplyIntegers)});
  sets.push_back({"avx512bw", "AVX-512 without VNNI", has_v4, avx512bw::kKernels});
#endif
#ifdef __x86_64__
  const bool has_v3 = __builtin_cpu_supports("x86-64-v3");
  sets.push_back({"avxvnni", "AVX-VNNI", has_v3 && __builtin_cpu_supports("avxvnni"),
                  WithIntegerGemm(avx2::kKernels, avxvnni::MultiplyIntegers)});
  sets.push_back({"avx2", "AVX2", has_v3, avx2::kKernels});
#endif
#ifdef __aarch64__
  const bool has_dots = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  sets.push_back({"i8mm", "NEON with i8mm", has_dots && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0,
                  WithIntegerGemm(neon::kKernels, i8mm::MultiplyIntegers)});
  sets.push_back({"neon", "NEON", has_dots, neon::kKernels});
#endif
  sets.push_back({"portable", "portable kernels", true, portable::kKernels});
  return sets;
}

}  // namespace

std::span<const InstructionSet> InstructionSets() {
  static const std::vector<InstructionSet> sets = ListInstructionSets();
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
