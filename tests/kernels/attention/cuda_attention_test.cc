// The paths of attention and latent attention that only the CUDA back end has.

#include <cstdlib>
#include <functional>
#include <set>

#include "kernels/cuda/attention/attention.h"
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

  // As in AttentionMatchesTheReference.
  static testing::AssertionResult AreNear(const std::vector<float>& actual,
                                          const std::vector<float>& expected) {
    return AllNear(actual, expected, [](size_t) { return kDeviations * 2 * 0x1p-12; });
  }

  testing::AssertionResult MatchesReference(const AttentionCase& spec) {
    return AreNear(Solve<AttentionProblem>(*gpu, spec), Solve<AttentionProblem>(*reference, spec));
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

// The chunks end inside steps of 64 keys, and the window starts inside them.
TEST_F(CudaAttentionTest, DeterministicWindowsDoNotDependOnHowAPromptIsCut) {
  const AttentionCase spec{.shape = {4, 1, 16, KvType::kFp8}, .runs = {{100, 45}}, .window = 70};
  const auto whole = SolveInChunks<AttentionProblem>(*deterministic, spec, 45);
  for (const int chunk : {4, 29})
    EXPECT_TRUE(SolveInChunks<AttentionProblem>(*deterministic, spec, chunk) == whole) << chunk;
}

// Decode rows, short runs and chunks, in any order. Those with long contexts are split.
TEST_F(CudaAttentionTest, AMixedStepSplitsEachRunByItsOwnContext) {
  const std::vector<RunCase> runs = {{5, 1}, {0, 70}, {330, 1}, {270, 8}, {290, 9}, {14, 2}};
  for (const KvType type : {KvType::kF16, KvType::kInt8})
    EXPECT_TRUE(MatchesReference({"", {6, 2, 16, type}, runs})) << KvTypeName(type);
  const LatentCase latent{"", {3, 24, 8, 16, 8}, {{0, 30}, {150, 1}, {140, 9}, {3, 2}}};
  ExpectNearReference(Solve<LatentProblem>(*gpu, latent), latent);
}

// By its totals, the batch might have a short run. So the decode kernel finds nothing to do.
TEST_F(CudaAttentionTest, ALaunchMayHaveNoWork) {
  EXPECT_TRUE(MatchesReference({"", {2, 1, 16}, {{0, 30}, {0, 9}, {7, 9}}}));
}

TEST_F(CudaAttentionTest, ADecodeRowOfALargeGroupTakesSeveralTiles) {
  EXPECT_TRUE(MatchesReference({"", {35, 1, 8}, {{140, 1}, {0, 1}}}));
}

// Several tiles of queries, and steps that are masked on the diagonal, by the window, or not at
// all.
TEST_F(CudaAttentionTest, PrefillMatchesTheReferenceWithEachSizeOfHead) {
  for (const auto& [size, type] : {std::pair{64, KvType::kF16},
                                   {96, KvType::kFp8},
                                   {128, KvType::kF16},
                                   {256, KvType::kInt8},
                                   {512, KvType::kF16},
                                   {512, KvType::kFp8}}) {
    const int tokens = size <= 128 ? 150 : 70;
    EXPECT_TRUE(MatchesReference(
        {.shape = {1, 1, size, type}, .runs = {{3, tokens}}, .window = size == 64 ? 100 : 0}))
        << size;
  }
}

// Sequences that share one long prefix, which a window of 1 makes cheap to write.
TEST_F(CudaAttentionTest, LongContextsMatchTheReference) {
  const RunCase whole = {0, 4730};
  const auto solve = [&](Backend& backend) {
    const AttentionProblem writer(backend, {.shape = {1, 1, 8}, .runs = {whole}, .window = 1});
    backend.Run(writer.op());
    DeviceData data(backend);
    std::vector<float> outputs;
    // A run alone has 37 parts, which are merged in groups. Among 140, a context is not split, so a
    // warp has more pages than it looks up at once.
    for (const auto& runs :
         {std::vector<RunCase>{{4727, 3}}, std::vector<RunCase>(140, {2150, 1})}) {
      AttentionOp op = writer.op();
      op.source = KvSource::kCache;
      op.window = 0;
      op.batch = data.PutBatch(runs, std::vector(runs.size(), ShuffledTables({whole})[0]));
      const int64_t floats = op.batch.tokens * op.row_width();
      op.qkv = data.Put(RandomFloats(floats, 1));
      op.output = data.Put(std::vector<float>(floats, NAN));
      ReserveAndRun(backend, op);
      std::ranges::copy(data.Get(op.output, floats), std::back_inserter(outputs));
    }
    return outputs;
  };
  EXPECT_TRUE(AreNear(solve(*gpu), solve(*reference)));
}

// The second kernel starts while the first still writes the tokens' own pages.
TEST_F(CudaAttentionTest, ALayerMayShareTheCacheOfTheKernelBeforeIt) {
  const AttentionCase spec{"", {4, 2, 16}, {{150, 1}, {16, 1}, {31, 1}}};
  const auto solve = [&](Backend& backend) {
    AttentionProblem problem(backend, spec);
    DeviceData data(backend);
    AttentionOp reader = problem.op();
    reader.source = KvSource::kCache;
    reader.qkv = data.Put(RandomFloats(reader.batch.tokens * reader.row_width(), 1));
    problem.Run();
    backend.Run(reader);
    return problem.Output();
  };
  EXPECT_TRUE(AreNear(solve(*gpu), solve(*reference)));
}

// The graph is sized for the model's longest context. Its counters must be zero again for the
// second replay, which has other positions.
TEST_F(CudaAttentionTest, AGraphFindsItsWorkAnewAtEachReplay) {
  const AttentionCase spec{
      .shape = {4, 2, 16}, .runs = {{20, 1}, {300, 1}, {270, 1}}, .source = KvSource::kCache};
  const AttentionProblem tested(*gpu, spec);
  const AttentionProblem exact(*reference, spec);
  std::array<Op, 1> ops = {tested.op()};
  std::get<AttentionOp>(ops[0]).batch.longest_context = 1 << 17;
  Require(gpu->Reserve(ops));
  ASSERT_TRUE(AsGpu(*gpu)->Capture(ops));
  const std::vector<float> queries = RandomFloats(3 * exact.op().row_width(), 1);
  for (const std::vector<int32_t>& positions : {std::vector{20, 300, 270}, {0, 100, 255}}) {
    for (const auto& [backend, op] :
         {std::pair{gpu.get(), tested.op()}, {reference.get(), exact.op()}}) {
      backend->Upload(const_cast<int32_t*>(op.batch.positions), positions.data(),
                      3 * sizeof(int32_t));
      backend->Upload(op.qkv, queries.data(), std::ssize(queries) * 4);
    }
    gpu->Replay(ops);
    reference->Run(exact.op());
    EXPECT_TRUE(AreNear(tested.Output(), exact.Output()));
  }
}

TEST(WorkListTest, AGraphLaunchesUnderTwoBlocksForEachTile) {
  const gpu::Queue queue{.multiprocessors = 132};
  const AttentionOp op{
      .batch = {.tokens = 64, .sequences = 64, .longest_run = 1, .longest_context = 1 << 17},
      .shape = {32, 8, 128}};
  const gpu::WorkList list = gpu::ListWork(
      queue, {}, {.batch = op.batch, .kv_heads = 8, .group = 4, .output = {.size = 128}},
      gpu::RunClasses(queue, op.batch).at(0), gpu::DecodeRule(queue, op));
  EXPECT_GE(list.blocks(), 64 * 8);
  EXPECT_LT(list.blocks(), 2 * 64 * 8);
}

TEST_F(CudaAttentionTest, TheSelfCheckTellsThePathsOfAStepApart) {
  const gpu::Queue queue;
  std::set<std::string> kinds;
  // Tokens, sequences, the longest run and the longest context.
  const std::vector<Batch> batches = {{2, 2, 1, 50},   {2, 2, 1, 500},  {4, 2, 3, 50},
                                      {40, 2, 20, 50}, {21, 2, 20, 50}, {21, 2, 20, 500}};
  for (const Batch& batch : batches)
    kinds.insert(gpu::KindOf({*gpu, queue}, AttentionOp{.batch = batch, .shape = {4, 2, 16}}));
  EXPECT_EQ(kinds.size(), batches.size());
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
