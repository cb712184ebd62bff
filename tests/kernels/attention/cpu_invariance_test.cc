#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/attention/cut_prompts.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

template <typename Problem, typename Case>
void ExpectSameBitsHoweverCut(const Case& spec) {
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
    if (!set.supported) continue;
    const std::vector<float> whole =
        SolveInChunks<Problem>(*CreateCpuBackend(set, 1), spec, spec.runs[0].length);
    const auto backend = CreateCpuBackend(set, 3);
    for (const int chunk : {1, 7, 100})
      EXPECT_TRUE(SolveInChunks<Problem>(*backend, spec, chunk) == whole)
          << set.name << " " << chunk;
  }
}

TEST(CpuBackend, SinksAndLargeGroupsDoNotDependOnHowAPromptIsCut) {
  ExpectSameBitsHoweverCut<AttentionProblem>(AttentionCase{.shape = {8, 1, 24},
                                                           .runs = {{230, 310}},
                                                           .window = 290,
                                                           .source = KvSource::kKeys,
                                                           .extra_width = 3,
                                                           .value_norm = true,
                                                           .query_scaling = {0.1F, 100},
                                                           .sinks = true});
}

// The whole prompt has too many heads and tokens to go through at once.
TEST(CpuBackend, LatentAttentionDoesNotDependOnHowAPromptIsCut) {
  ExpectSameBitsHoweverCut<LatentProblem>(LatentCase{.shape = {15, 40, 8, 24, 16},
                                                     .runs = {{230, 290}},
                                                     .format = {Codec::kInt4, 32},
                                                     .query_scaling = {0.1F, 100},
                                                     .input_bits = 8});
}

}  // namespace
}  // namespace bitsift
