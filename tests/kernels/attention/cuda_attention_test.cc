// The paths of attention and latent attention that only the CUDA back end has.

#include <cstdlib>
#include <functional>

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/gpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/attention/attention_checks.h"
#include "tests/kernels/attention/cut_prompts.h"
#include "tests/kernels/tolerance.h"
#include "tests/server/model/forwarding_backend.h"

namespace bitsift {
namespace {

// Runs each operation of one type with a fault in it.
template <typename T>
class MiswiredBackend final : public model::ForwardingBackend {
 public:
  explicit MiswiredBackend(std::unique_ptr<Backend> inner) : ForwardingBackend(std::move(inner)) {}

  void Run(const Op& op) override {
    Op changed = op;
    if (T* typed = std::get_if<T>(&changed); typed != nullptr && fault) fault(*typed);
    ForwardingBackend::Run(changed);
  }

  std::function<void(T&)> fault;
};

class CudaAttentionTest : public testing::Test {
 protected:
  void SetUp() override {
    auto created = CreateCudaBackend(0);
    if (!created.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr)
      GTEST_SKIP() << created.status().message();
    ASSERT_OK_AND_ASSIGN(gpu, std::move(created));
    ASSERT_OK_AND_ASSIGN(deterministic, CreateCudaBackend(0, {{.deterministic = true}}));
  }

  // Six deviations of a rounding to f16, which reaches scores with a deviation of 2, and values.
  void ExpectNearReference(const std::vector<float>& actual, const LatentCase& spec) {
    EXPECT_TRUE(AllNear(actual, Solve<LatentProblem>(*reference, spec),
                        [](size_t) { return kDeviations * 2.5 * 0x1p-11; }));
  }

  template <typename Problem, typename T>
  void ExpectCheckFinds(const auto& spec, std::initializer_list<void (*)(T&)> faults) {
    MiswiredBackend<T> backend(Require(CreateCudaBackend(0)));
    const gpu::Queue queue;
    const Problem problem(backend, spec);
    EXPECT_OK(gpu::RunChecked({backend, queue}, problem.op()));
    for (const auto& fault : faults) {
      backend.fault = fault;
      EXPECT_THAT(gpu::RunChecked({backend, queue}, problem.op()),
                  IsError(absl::StatusCode::kFailedPrecondition, "expected"))
          << &fault - faults.begin();
    }
  }

  std::unique_ptr<Backend> gpu;
  std::unique_ptr<Backend> deterministic;
  std::unique_ptr<Backend> reference = CreateReferenceBackend();
};

TEST_F(CudaAttentionTest, DeterministicOptionsMatchTheReference) {
  CheckAttentionOptions(*deterministic, KvType::kF16);
}

TEST_F(CudaAttentionTest, DeterministicLatentsMatchTheReference) {
  CheckLatentCases(*deterministic, Arithmetic::k16Bit);
}

TEST_F(CudaAttentionTest, DeterministicResultsDoNotDependOnHowAPromptIsCut) {
  const AttentionCase wide{.shape = {3, 1, 264}, .runs = {{10, 9}}, .sinks = true};
  const LatentCase latent{"", {3, 24, 8, 16, 8}, {{120, 37}}};
  const auto whole_wide = SolveInChunks<AttentionProblem>(*deterministic, wide, 9);
  const auto whole_latent = SolveInChunks<LatentProblem>(*deterministic, latent, 37);
  for (const int chunk : {1, 7}) {
    EXPECT_TRUE(SolveInChunks<AttentionProblem>(*deterministic, wide, chunk) == whole_wide);
    EXPECT_TRUE(SolveInChunks<LatentProblem>(*deterministic, latent, chunk) == whole_latent);
  }
}

// A deterministic queue takes 8,192 pairs of a head and a token at a time.
TEST_F(CudaAttentionTest, ALargeBatchGoesThroughSomeHeadsAtATime) {
  const LatentCase spec{"", {64, 8, 8, 8, 8}, std::vector<RunCase>(13, {0, 10})};
  ExpectNearReference(Solve<LatentProblem>(*deterministic, spec), spec);
}

// A graph is sized for the model's longest context, so most of its parts have nothing to do.
TEST_F(CudaAttentionTest, AGraphOfLatentAttentionServesShortAndLongContexts) {
  const LatentCase spec{"", {20, 24, 8, 16, 8}, {{0, 1}, {700, 1}, {40, 1}}};
  const LatentProblem problem(*gpu, spec);
  std::array<Op, 1> ops = {problem.op()};
  std::get<LatentAttentionOp>(ops[0]).batch.longest_context = 1 << 17;
  Require(gpu->Reserve(ops));
  ASSERT_TRUE(AsGpu(*gpu)->Capture(ops));
  gpu->Replay(ops);
  ExpectNearReference(problem.Output(), spec);
}

TEST_F(CudaAttentionTest, TheSelfCheckFindsAFaultInEachOption) {
  AttentionCase spec{.shape = {4, 2, 16},
                     .runs = {{0, 30}, {0, 1}},
                     .head_norms = true,
                     .source = KvSource::kKeys,
                     .extra_width = 3,
                     .value_norm = true,
                     .query_scaling = {0.3F, 8192},
                     .sinks = true,
                     .page_gap = 4096};
  ExpectCheckFinds<AttentionProblem, AttentionOp>(
      spec,
      {[](AttentionOp& op) { op.extra_width = 0; }, [](AttentionOp& op) { op.value_norm = {}; },
       [](AttentionOp& op) { op.query_scaling = {}; },
       [](AttentionOp& op) { op.sinks = nullptr; }});
  spec.source = KvSource::kCache;
  ExpectCheckFinds<AttentionProblem, AttentionOp>(spec, {[](AttentionOp& op) {
                                                    if (op.source == KvSource::kCache)
                                                      op.page_gap = 0;
                                                  }});
}

TEST_F(CudaAttentionTest, TheSelfCheckFindsAFaultInLatentAttention) {
  ExpectCheckFinds<LatentProblem, LatentAttentionOp>(
      LatentCase{.shape = {3, 24, 8, 16, 8},
                 .runs = {{0, 30}, {0, 1}},
                 .format = {Codec::kBf16, 0},
                 .interleaved = true,
                 .query_scaling = {0.3F, 8192},
                 .page_gap = 4096},
      {[](LatentAttentionOp& op) { op.interleaved = false; },
       [](LatentAttentionOp& op) { op.query_scaling = {}; },
       [](LatentAttentionOp& op) { op.latent_norm.epsilon = 0; }});
}

}  // namespace
}  // namespace bitsift
