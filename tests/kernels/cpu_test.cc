#include <vector>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/backend_suite.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {

namespace cpu {

namespace emulated_avx512 {
extern const Kernels kKernels;
}

// GoogleTest would otherwise print the bytes.
void PrintTo(const InstructionSet& set, std::ostream* out) { *out << set.name; }

}  // namespace cpu

namespace {

Subject SubjectOf(const cpu::InstructionSet& set) {
  const auto create = [set]() -> absl::StatusOr<std::unique_ptr<Backend>> {
    if (!set.supported) return absl::UnavailableError("this processor lacks the instruction set");
    return CreateCpuBackend(set, 3);
  };
  return {std::string(set.name), create, Arithmetic::kInt8OrF32};
}

std::vector<cpu::InstructionSet> TestedSets() {
  std::vector sets(cpu::InstructionSets().begin(), cpu::InstructionSets().end());
#ifdef BITSIFT_EMULATED_AVX512
  sets.push_back({"emulated_avx512", "", __builtin_cpu_supports("x86-64-v3") != 0,
                  cpu::emulated_avx512::kKernels});
#endif
  return sets;
}

std::vector<Subject> Subjects() {
  std::vector<Subject> subjects;
  for (const cpu::InstructionSet& set : TestedSets()) subjects.push_back(SubjectOf(set));
  return subjects;
}

INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, testing::ValuesIn(Subjects()), SubjectName);

// Tests that every instruction set must pass.
class InstructionSetTest : public testing::TestWithParam<cpu::InstructionSet> {
 protected:
  void SetUp() override {
    if (!GetParam().supported) GTEST_SKIP() << "this processor lacks the instruction set";
    many_threads = CreateCpuBackend(GetParam(), 3);
    one_thread = CreateCpuBackend(GetParam(), 1);
  }

  void RunEachTokenAlone(const LinearOp& all) {
    for (int token = 0; token < all.tokens; ++token) {
      LinearOp op = all;
      op.tokens = 1;
      op.input_rows = all.input_rows != nullptr ? all.input_rows + token : &token;
      op.coarse_tokens = token < all.coarse_tokens ? 1 : 0;
      op.output += token * op.output_width();
      one_thread->Run(op);
    }
  }

  std::unique_ptr<Backend> many_threads;
  std::unique_ptr<Backend> one_thread;
};

INSTANTIATE_TEST_SUITE_P(Cpu, InstructionSetTest, testing::ValuesIn(TestedSets()),
                         [](const auto& test) { return std::string(test.param.name); });

TEST_P(InstructionSetTest, ATokensProductsDoNotDependOnTheBatchOrTheThreads) {
  int number = 0;
  for (LinearCase spec : LinearCases()) {
    if (spec.tokens == 1) continue;
    if (++number % 3 == 0) spec.input_bits = 16;
    LinearProblem together(*many_threads, spec);
    together.Run();
    const LinearProblem alone(*one_thread, spec);
    RunEachTokenAlone(alone.op());
    EXPECT_TRUE(together.Output() == alone.Output()) << spec.name;
  }
}

// Each number of tokens has a kernel of its own, up to a tile, and again for the last tile.
TEST_P(InstructionSetTest, EveryShortRunWithOutliersMatchesItsTokensAlone) {
  constexpr int64_t kColumns = 600;
  const auto add_outliers = [](const LinearOp& op) {
    for (int64_t token = 0; token < op.tokens; token += 1 + token % 3)
      const_cast<float*>(op.input)[token * kColumns + (kColumns - 1 - 47 * token % kColumns)] = 500;
  };
  for (const Codec codec : {Codec::kInt4, Codec::kInt8, Codec::kInt4Plus4, Codec::kIq4}) {
    for (int tokens = 2; tokens <= 13; ++tokens) {
      const LinearCase spec{.tokens = tokens,
                            .columns = kColumns,
                            .matrices = {{{codec, 32}, 33}},
                            .coarse_tokens = tokens / 2};
      LinearProblem together(*many_threads, spec);
      const LinearProblem alone(*one_thread, spec);
      add_outliers(together.op());
      add_outliers(alone.op());
      together.Run();
      RunEachTokenAlone(alone.op());
      EXPECT_TRUE(together.Output() == alone.Output()) << InfoOf(codec).name << " " << tokens;
    }
  }
}

// Tokens are bounded several at a time.
TEST_P(InstructionSetTest, RescoringATokenDoesNotDependOnTheBatch) {
  const LinearCase spec{.tokens = 11, .columns = 72, .matrices = {{{Codec::kInt4Plus4, 32}, 3001}}};
  const std::vector<SampleRequest> requests(spec.tokens, {.settings = {.top_k = 2}});
  const auto rescore = [&](Backend& backend, int at_once) {
    const LinearProblem problem(backend, spec);
    uint32_t rows_read = 0;
    for (int token = 0; token < spec.tokens; token += at_once) {
      RescoreOp op{.linear = problem.op(), .requests = &requests[token], .rows_read = &rows_read};
      op.linear.tokens = at_once;
      op.linear.input += token * spec.columns;
      op.linear.output += token * op.linear.output_width();
      backend.Run(op.Scan());
      ReserveAndRun(backend, op);
    }
    return std::pair(problem.Output(), rows_read);
  };
  EXPECT_TRUE(rescore(*many_threads, spec.tokens) == rescore(*one_thread, 1));
}

TEST_P(InstructionSetTest, SixteenBitInputsLoseNextToNothing) {
  const auto reference = CreateReferenceBackend();
  for (const int tokens : {1, 101}) {
    const LinearCase spec{.tokens = tokens,
                          .columns = 600,
                          .matrices = {{{Codec::kInt8, 32}, 35}, {{Codec::kInt4Plus4, 16}, 9, 3}},
                          .norm = NormKind::kRms,
                          .coarse_tokens = tokens / 3,
                          .input_bits = 16};
    // The remainder is at most half a step, and has 127 steps of its own.
    const double tolerance = kDeviations * 1.4 * RelativeError(Arithmetic::kInt8OrF32, spec) / 254;
    EXPECT_TRUE(AllNear(Solve<LinearProblem>(*many_threads, spec),
                        Solve<LinearProblem>(*reference, spec), [&](size_t) { return tolerance; }));
  }
}

TEST(CpuBackend, ATokensExpertsDoNotDependOnTheBatchOrTheThreads) {
  const cpu::InstructionSet set = Require(cpu::ChooseInstructionSet(""));
  const auto many_threads = CreateCpuBackend(set, 3);
  const auto one_thread = CreateCpuBackend(set, 1);
  for (const ExpertsCase& spec : ExpertsCases()) {
    ExpertsProblem together(*many_threads, spec);
    together.Run();
    const ExpertsProblem alone(*one_thread, spec);
    for (int64_t token = 0; token < spec.tokens; ++token) {
      ExpertsOp op = alone.op();
      op.tokens = 1;
      op.coarse_tokens = token < spec.coarse_tokens ? 1 : 0;
      op.input += token * spec.width;
      op.output += token * spec.width;
      op.routes.experts += token * spec.choices;
      op.routes.weights += token * spec.choices;
      one_thread->Run(op);
    }
    EXPECT_TRUE(together.Output() == alone.Output()) << spec.name;
  }
}

TEST_P(InstructionSetTest, AttentionDoesNotDependOnHowAPromptIsCutOrOnTheThreads) {
  constexpr int kLength = 800;
  AttentionShape shape{2, 1, 24};
  const auto tables = ShuffledTables({{0, kLength}});
  const auto attend = [&](Backend& backend, int chunk, int window) {
    DeviceData data(backend);
    std::vector<float> qkv = RandomFloats(kLength * shape.qkv_width(), 1);
    std::vector<std::byte> cache(PagesOf({{0, kLength}}) * backend.KvPageBytes(shape),
                                 std::byte{0xFF});
    const int64_t width = int64_t{shape.heads} * shape.head_size;
    std::vector<float> output(kLength * width);
    for (int done = 0; done < kLength; done += chunk) {
      ReserveAndRun(backend, AttentionOp{.batch = data.PutBatch(
                                             {{done, std::min(chunk, kLength - done)}}, tables),
                                         .shape = shape,
                                         .qkv = &qkv[done * shape.qkv_width()],
                                         .score_cap = window > 0 ? 2.0F : 0,
                                         .window = window,
                                         .cache = cache.data(),
                                         .output = &output[done * width]});
    }
    return output;
  };
  for (const auto& [window, type] :
       {std::pair{0, KvType::kF16}, {23, KvType::kF16}, {301, KvType::kInt8}}) {
    shape.kv_type = type;
    const std::vector<float> whole = attend(*one_thread, kLength, window);
    for (const int chunk : {1, 7, 100})
      EXPECT_TRUE(attend(*many_threads, chunk, window) == whole) << chunk << " " << window;
  }
}

TEST(CpuBackend, ANanInputReachesOnlyItsOwnTokensOutputs) {
  const auto backend = CreateCpuBackend(Require(cpu::ChooseInstructionSet("")), 1);
  LinearProblem problem(*backend, {"", 2, 64, {{{Codec::kInt4, 32}, 3}}});
  const float nan = std::nanf("");
  backend->Upload(const_cast<float*>(problem.op().input) + 37, &nan, sizeof(nan));
  problem.Run();
  const auto number = testing::Not(testing::IsNan());
  EXPECT_THAT(problem.Output(), testing::ElementsAre(testing::IsNan(), testing::IsNan(),
                                                     testing::IsNan(), number, number, number));
}

TEST(CpuBackend, DequantizesFromAHugeStack) {
  CheckHugeStack(*CreateCpuBackend(Require(cpu::ChooseInstructionSet("")), 2));
}

TEST(InstructionSets, AnUnknownNameIsRefusedWithTheKnownOnes) {
  EXPECT_THAT(cpu::ChooseInstructionSet("mmx").status(),
              IsError(absl::StatusCode::kInvalidArgument, "portable, not \"mmx\""));
}

}  // namespace
}  // namespace bitsift
