// The GPU's experts: their cache, their graphs and their self-check.

#include "kernels/cuda/experts/experts.h"

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/runtime/cuda_backend.h"
#include "kernels/gpu_backend.h"
#include "kernels/quant/float_formats.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/problems.h"
#include "tests/server/model/forwarding_backend.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

constexpr QuantFormat kFormat{Codec::kInt4, 32};

class GpuExpertsTest : public GpuFixture {
 protected:
  // What the self-check says of the operation.
  absl::Status Check(const Op& op) {
    GpuBackend& device = *AsGpu(*backend);
    Require(device.Restart(device.fast_paths()));
    device.SetChecks({.operations = true});
    device.Run(op);
    device.SetChecks({});
    return device.Finish();
  }
};

// Plain SwiGLU; clamped, with biases and two formats; and not gated.
std::vector<ExpertsCase> KindsOfExperts() {
  std::vector cases(3, ExpertsCase{"plain", kFormat, 3, 8, 2, 64, 64});
  cases[1].name = "mixed";
  cases[1].activation = Activation::kClampedSwiglu;
  cases[1].up_format = {Codec::kInt8, 32};
  cases[1].biases = true;
  cases[2].name = "ungated";
  cases[2].activation = Activation::kReluSquared;
  cases[2].gated = cases[2].in_place = cases[2].accumulate = false;
  return cases;
}

// Chance decides which of an expert's passes a token is in. Blocks take three items or four.
TEST_F(GpuExpertsTest, EqualTokensGetEqualBitsInEveryPass) {
  int multiprocessors = 0;
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  constexpr int kTokens = 40;
  constexpr int64_t kWidth = 320;
  ExpertsProblem problem(*backend, {.format = kFormat,
                                    .tokens = kTokens,
                                    .experts = 5,
                                    .choices = 1,
                                    .width = kWidth,
                                    .size = int64_t{32} * (multiprocessors + 9),
                                    .crowded = true,
                                    .in_place = false,
                                    .accumulate = false});
  const ExpertsOp& op = problem.op();
  DeviceData data(*backend);
  std::vector<float> inputs = data.Get(op.input, kTokens * kWidth);
  for (size_t i = kWidth; i < inputs.size(); ++i) inputs[i] = inputs[i - kWidth];
  ExpertsOp alike = op;
  alike.input = data.Put(inputs);
  alike.routes.weights = data.Put(std::vector(kTokens, 1.0F));
  backend->Run(alike);

  const std::vector<float> outputs = problem.Output();
  const std::span<const float> all = outputs;
  EXPECT_THAT(all.subspan(kWidth), testing::ElementsAreArray(all.first(all.size() - kWidth)));
}

// Each run visits more experts than there are slots, and those of one layer evict the other's.
TEST_F(GpuExpertsTest, CachedExpertsGiveTheSameBitsAsResidentOnes) {
  for (const ExpertsCase& spec : KindsOfExperts()) {
    const int64_t expert_bytes =
        2 * QuantMatrix::BytesOf(kFormat, 64, 64) +
        (spec.gated ? QuantMatrix::BytesOf(spec.up_format.value_or(kFormat), 64, 64) : 0);
    for (const int slots : {1, 3, 16}) {
      SCOPED_TRACE(testing::Message() << spec.name << " in " << slots);
      const auto cached = Require(CreateCudaBackend(0));
      ExpertsProblem first(*cached, spec, Residence::kHost);
      ExpertsProblem second(*cached, spec, Residence::kHost);
      const std::array layers = {first.op().weights, second.op().weights};
      EXPECT_THAT(cached->CacheExperts(layers, expert_bytes - 1).status(),
                  IsError(absl::StatusCode::kInvalidArgument, "at least one expert"));
      ASSERT_EQ(Require(cached->CacheExperts(layers, slots * expert_bytes)), slots);
      ExpertsProblem expected(*backend, spec);
      for (int round = 0; round < 2; ++round) {
        expected.Run();
        first.Run();
        second.Run();
        EXPECT_EQ(first.Output(), expected.Output());
        EXPECT_EQ(second.Output(), expected.Output());
      }
    }
  }
}

// The routes change after the capture, as they do from step to step.
TEST_F(GpuExpertsTest, AGraphFollowsNewRoutes) {
  for (const ExpertsCase& spec : KindsOfExperts()) {
    const auto routed = [&](bool in_a_graph) {
      DeviceData data(*backend);
      const ExpertsProblem problem(*backend, spec);
      float* logits = data.Put(std::vector(24, kNan));
      const std::array<Op, 2> ops = {RouteOp{.tokens = 3,
                                             .experts = 8,
                                             .logits = logits,
                                             .routes = problem.op().routes,
                                             .scoring = Scoring::kSigmoid,
                                             .bias = data.Put(RandomFloats(8, 1, -0.1F, 0.1F)),
                                             .groups = 4,
                                             .chosen_groups = 2},
                                     problem.op()};
      EXPECT_TRUE(!in_a_graph || AsGpu(*backend)->Capture(ops));
      for (const uint64_t seed : {2, 3}) {
        const std::vector<float> values = RandomFloats(24, seed);
        backend->Upload(logits, values.data(), std::ssize(values) * sizeof(float));
        if (in_a_graph) {
          backend->Replay(ops);
        } else {
          for (const Op& op : ops) backend->Run(op);
        }
        Require(backend->Finish());
      }
      return problem.Output();
    };
    EXPECT_EQ(routed(true), routed(false)) << spec.name;
  }
}

TEST_F(GpuExpertsTest, TheSelfCheckPassesEveryKindOfExpertsAndEpilogue) {
  for (ExpertsCase spec : KindsOfExperts()) {
    for (const bool biases : {false, true}) {
      spec.biases = biases;
      EXPECT_OK(Check(ExpertsProblem(*backend, spec).op())) << spec.name;
    }
  }
  for (const LinearCase& spec : LinearCases()) {
    if (spec.tokens != 13 || (spec.activation < Activation::kReluSquared &&
                              std::ssize(spec.matrices) < kMaxFusedMatrices))
      continue;
    EXPECT_OK(Check(LinearProblem(*backend, spec).op())) << spec.name;
  }
}

// Logits this close have scores that differ by a rounding or two, so the devices choose
// differently.
TEST_F(GpuExpertsTest, TheSelfCheckPassesRoutesThatRoundingDecides) {
  constexpr int kTokens = 16;
  DeviceData data(*backend);
  RouteOp op{.tokens = kTokens,
             .experts = 64,
             .logits = data.Put(RandomFloats(int64_t{kTokens} * 65, 1, 1, 1 + 0x1p-20F)),
             .renormalize = true,
             .routes = {6, data.Put(std::vector(size_t{6} * kTokens, -1)),
                        data.Put(std::vector(size_t{6} * kTokens, kNan))},
             .extra_width = 1,
             .bias = data.Put(RandomFloats(64, 2, 0, 0x1p-23F)),
             .groups = 8,
             .chosen_groups = 4,
             .factors = data.Put(RandomFloats(64, 3))};
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid}) {
    op.scoring = scoring;
    EXPECT_OK(Check(op));
  }
}

// Changes each operation before it runs. Its checks launch their plain kernels on the default
// stream, which the back end's own does not wait for.
class FaultyDevice final : public model::ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  template <typename T>
  void ExpectCaught(const T& op, const std::vector<std::function<void(T&)>>& faults) {
    const gpu::Queue queue;
    fault_ = [](Op&) {};
    EXPECT_OK(gpu::RunChecked({*this, queue}, op));
    for (size_t i = 0; i < faults.size(); ++i) {
      fault_ = [&](Op& spoiled) { faults[i](std::get<T>(spoiled)); };
      EXPECT_THAT(gpu::RunChecked({*this, queue}, op),
                  IsError(absl::StatusCode::kFailedPrecondition, "expected"))
          << i;
    }
  }

  void Run(const Op& op) override {
    cudaDeviceSynchronize();
    Op spoiled = op;
    fault_(spoiled);
    ForwardingBackend::Run(spoiled);
  }
  void Download(void* host, const void* device, int64_t bytes) override {
    cudaDeviceSynchronize();
    ForwardingBackend::Download(host, device, bytes);
  }

 private:
  std::function<void(Op&)> fault_;
};

TEST_F(GpuExpertsTest, TheSelfCheckCatchesADeviceThatIgnoresAField) {
  FaultyDevice device(std::move(backend));
  ExpertsCase spec = KindsOfExperts()[1];
  spec.in_place = spec.accumulate = false;
  const ExpertsProblem gated(device, spec);
  device.ExpectCaught(gated.op(), {[](ExpertsOp& op) { op.input_bias = nullptr; },
                                   [](ExpertsOp& op) { op.output_bias = nullptr; },
                                   [](ExpertsOp& op) { op.activation = Activation::kSilu; },
                                   [](ExpertsOp& op) { op.accumulate = true; }});
  const ExpertsProblem ungated(device, KindsOfExperts()[2]);
  device.ExpectCaught(ungated.op(), {[](ExpertsOp& op) { op.activation = Activation::kSilu; }});

  DeviceData data(device);
  const RouteOp route{.tokens = 3,
                      .experts = 8,
                      .logits = data.Put(RandomFloats(27, 1)),
                      .routes = gated.op().routes,
                      .extra_width = 1,
                      .scoring = Scoring::kSigmoid,
                      .bias = data.Put(RandomFloats(8, 2, -0.3F, 0.3F)),
                      .groups = 4,
                      .chosen_groups = 1,
                      .factors = data.Put(RandomFloats(8, 3))};
  device.ExpectCaught(
      route,
      {[](RouteOp& op) { op.extra_width = 0; }, [](RouteOp& op) { op.scoring = Scoring::kSoftmax; },
       [](RouteOp& op) { op.bias = nullptr; }, [](RouteOp& op) { op.groups = 1; },
       [](RouteOp& op) { op.factors = nullptr; }});
}

// Results cannot show this: a layer that has lost its cache reads its experts from the host.
TEST_F(GpuExpertsTest, ASecondCacheLeavesTheFirstInUse) {
  const ExpertsCase spec{"", kFormat, 3, 8, 2, 64, 64};
  ExpertsProblem first(*backend, spec, Residence::kHost);
  ExpertsProblem second(*backend, spec, Residence::kHost);
  const int64_t expert_bytes = gpu::kExpertStacks * QuantMatrix::BytesOf(kFormat, 64, 64);

  gpu::CachedExperts caches;
  ASSERT_OK(caches.Add({}, std::array{first.op().weights}, 3 * expert_bytes).status());
  ASSERT_OK(caches.Add({}, std::array{second.op().weights}, 5 * expert_bytes).status());
  EXPECT_EQ(caches.LayerOf(first.op().weights).cache.slots, 3);
  EXPECT_EQ(caches.LayerOf(second.op().weights).cache.slots, 5);
}

}  // namespace
}  // namespace bitsift
