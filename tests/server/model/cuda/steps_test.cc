// What a decode step asks of the CUDA runtime, and that graphs and padding change no result. The
// linker sends the runtime's calls through the functions at the end.

#include <cuda_runtime_api.h>

#include "kernels/devices.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/every_token.h"

namespace bitsift::model {
namespace {

struct Calls {
  int kernels = 0;
  int graphs = 0;
  int uploads = 0;
  int downloads = 0;

  bool operator==(const Calls&) const = default;
};

Calls calls;

using GpuStepTest = GpuFixture;

std::unique_ptr<Model> LoadWith(const std::filesystem::path& folder, const GpuOptions& gpu,
                                ModelOptions options) {
  options.self_check = false;  // so a step's kernels are counted as it is captured
  return Require(LoadModel(folder, Require(OpenDevice("cuda", 1, gpu)).backend, options));
}

std::unique_ptr<Model> RandomLlama(int layers) {
  const TempFolder folder;
  folder.Write("config.json",
               absl::StrFormat(R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 64,
      "intermediate_size": 96, "num_hidden_layers": %d, "num_attention_heads": 2, "max_position_embeddings": 32})",
                               layers));
  return LoadWith(folder.path(), {},
                  {.weights = {.quantize = *ParseFormat("int4"), .random = true},
                   .max_batch = 16,
                   .step_tokens = 16});
}

Calls Decode(Model& model, int sequences, int position) {
  const Steering greedy = {.settings = {.temperature = 0}};
  PlanBuilder builder(model.limits());
  for (int i = 0; i < sequences; ++i) {
    builder.AddRun(i, position, std::array{i});
    builder.AddSample(0, &greedy);
  }
  calls = {};
  RunStep(model, builder);
  return calls;
}

TEST_F(GpuStepTest, ASteadyStepIsOneGraphAndOneCopyEachWay) {
  const auto model = RandomLlama(2);
  EXPECT_GT(Decode(*model, 8, 0).kernels, 0);
  for (int position = 1; position <= 4; ++position) {
    EXPECT_EQ(Decode(*model, 9 - position, position),
              (Calls{.graphs = 1, .uploads = 1, .downloads = 1}));
  }
}

TEST_F(GpuStepTest, SoIsOneOfEveryKindOfBlock) {
  for (const char* family : {"qwen3_next", "lfm2_moe", "nemotron_h", "deepseek_v3", "gemma4_text",
                             "gemma4", "gpt_oss"}) {
    const auto model = LoadWith(ModelFixture(family), {}, {.context = 16, .max_batch = 4});
    PlanBuilder builder(model->limits());
    const Steering greedy = {.settings = {.temperature = 0}};
    for (int position = 0; position < 2; ++position) {
      for (int i = 0; i < 4 - position; ++i) {
        builder.AddRun(i, position, std::array{i});
        builder.AddSample(0, &greedy);
      }
      calls = {};
      RunStep(*model, builder);
    }
    EXPECT_EQ(calls, (Calls{.graphs = 1, .uploads = 1, .downloads = 1})) << family;
  }
}

TEST_F(GpuStepTest, ALlamaLayerIsFiveKernels) {
  const auto shallow = RandomLlama(1);
  const auto deep = RandomLlama(2);
  for (const int sequences : {1, 3, 16}) {
    const int one_layer = Decode(*shallow, sequences, 0).kernels;
    EXPECT_EQ(Decode(*deep, sequences, 0).kernels - one_layer, 5) << sequences;
  }
}

// Scores `count` copies of the text together, a token at a time, and returns those of the last.
std::vector<float> ScoreTogether(Model& model, const std::vector<int32_t>& tokens, int count) {
  std::vector<float> logprobs;
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model.limits());
  for (int position = 0; position + 1 < std::ssize(tokens); ++position) {
    for (int i = 0; i < count; ++i) {
      builder.AddRun(i, position, std::array{tokens[position]});
      builder.AddSample(0, &scored, tokens[position + 1]);
    }
    const std::vector<SampleResult> results = RunStep(model, builder);
    EXPECT_EQ(results.size(), count);
    logprobs.push_back(results.back().logprob);
  }
  return logprobs;
}

TEST_F(GpuStepTest, RepeatedAndPaddedStepsScoreAsTransformersDoes) {
  for (const char* family : {"qwen3", "gemma2", "mixtral", "qwen3_5", "granite_mamba"}) {
    const Expected expected = Shortened(ExpectedOf(family), 26);
    const auto model = LoadWith(ModelFixture(family), {}, {.max_batch = 4});
    EXPECT_THAT(ScoreTogether(*model, expected.tokens, 3),
                testing::Pointwise(testing::FloatNear(kGpuTolerance.each), expected.logprobs))
        << family;
  }
}

// The lengths differ from step to step, but all fall in one bucket.
TEST_F(GpuStepTest, AVerifyingStepIsOneGraphAndScoresAsTransformersDoes) {
  const std::vector<std::vector<int>> steps = {{2, 4, 3}, {1, 1, 8}, {5, 5}, {2, 7, 1}};
  const Steering scored = {.wants_logprob = true};
  for (const char* family : {"gemma2", "qwen3_next", "nemotron_h", "deepseek_v3"}) {
    SCOPED_TRACE(family);
    const Expected expected = ExpectedOf(family);
    const auto model =
        LoadWith(ModelFixture(family), {},
                 {.context = 32, .max_batch = 3, .speculation = Speculation::kNgram});
    PlanBuilder builder(model->limits());
    std::array<int, 3> ends = {};
    for (const std::vector<int>& lengths : steps) {
      std::vector<float> wanted;
      for (size_t run = 0; run < lengths.size(); ++run) {
        int& end = ends[run];
        builder.AddRun(static_cast<int>(run), end,
                       std::span(expected.tokens).subspan(end, lengths[run]));
        for (int i = 0; i < lengths[run]; ++i, ++end) {
          builder.AddSample(i, &scored, expected.tokens[end + 1]);
          wanted.push_back(expected.logprobs[end]);
        }
      }
      calls = {};
      std::vector<float> logprobs;
      for (const SampleResult& sample : RunStep(*model, builder))
        logprobs.push_back(sample.logprob);
      EXPECT_THAT(logprobs, testing::Pointwise(testing::FloatNear(kGpuTolerance.each), wanted));
      if (&lengths == steps.data()) continue;
      EXPECT_EQ(calls, (Calls{.graphs = 1, .uploads = 1, .downloads = 1}));
    }
  }
}

// Each has kernels, or tolerances, of its own.
TEST_F(GpuStepTest, TheSelfCheckPassesWithEveryOption) {
  const auto check = [](const char* family, const GpuOptions& gpu, ModelOptions options) {
    options.context = 24;
    options.max_batch = 2;
    absl::StatusOr<OpenedDevice> device = OpenDevice("cuda", 1, gpu);
    if (!device.ok() && gpu.activations == GemmType::kFp8) return;  // before sm_89
    const auto model =
        Require(LoadModel(ModelFixture(family), Require(std::move(device)).backend, options));
    EXPECT_THAT(model->info().notes,
                testing::Not(testing::Contains(testing::HasSubstr("self-check"))));
  };
  const WeightOptions int4 = {*ParseFormat("int4")};
  check("qwen3", {.activations = GemmType::kInt8}, {.weights = int4, .kv_type = KvType::kInt8});
  check("gpt2", {.activations = GemmType::kFp8}, {.weights = int4, .kv_type = KvType::kFp8});
  check("olmoe", {.deterministic = true}, {.kv_type = KvType::kF32, .expert_cache_bytes = 1 << 16});
  check("gemma4_text", {.deterministic = true}, {.weights = int4, .kv_type = KvType::kInt8});
  check("nemotron_h", {}, {.weights = int4, .expert_cache_bytes = 1 << 16});
  check("deepseek_v3", {.deterministic = true}, {.weights = int4});
  check("../quantized/gptq_act_order", {}, {});
  check("../quantized/modelopt_int4_awq", {}, {});
}

// The second model's load moves the scratch memory, and gives the device another expert cache.
TEST_F(GpuStepTest, ModelsThatShareADeviceKeepTheirGraphs) {
  const std::vector<ModelOrder> orders = {
      {ModelFixture("olmoe"),
       {.context = 24, .max_batch = 2, .step_tokens = 8, .expert_cache_bytes = 1 << 16}},
      {ModelFixture("mixtral"), {.context = 24, .max_batch = 2, .expert_cache_bytes = 1 << 17}}};
  const auto models = Require(LoadModels(orders, Require(OpenDevice("cuda", 1)).backend));
  for (const auto& model : models) {
    EXPECT_THAT(model->info().notes,
                testing::Not(testing::Contains(testing::HasSubstr("self-check"))));
    EXPECT_EQ(Decode(*model, 2, 0), (Calls{.graphs = 1, .uploads = 1, .downloads = 1}));
  }
  for (size_t i = 0; i < orders.size(); ++i) {
    const Expected expected = Shortened(ExpectedOf(orders[i].path.filename()), 8);
    EXPECT_THAT(ScoreTogether(*models[i], expected.tokens, 2),
                testing::Pointwise(testing::FloatNear(kGpuTolerance.each), expected.logprobs));
  }
}

TEST_F(GpuStepTest, DeterministicResultsDoNotDependOnTheBatch) {
  for (const char* family : {"mistral", "qwen3_moe"}) {
    const Expected expected = ExpectedOf(family);
    const std::vector tokens(expected.tokens.begin(), expected.tokens.begin() + 81);
    const auto model = LoadWith(ModelFixture(family), {.deterministic = true},
                                {.weights = {*ParseFormat("int4")}, .max_batch = 4});
    std::vector<float> whole = Score(*model, tokens, 80);
    EXPECT_EQ(Score(*model, tokens, 13), whole) << family;
    whole.resize(18);
    EXPECT_EQ(ScoreTogether(*model, {tokens.begin(), tokens.begin() + 19}, 3), whole) << family;
  }
}

}  // namespace
}  // namespace bitsift::model

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

decltype(cudaGraphLaunch) __real_cudaGraphLaunch;
decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;
decltype(cudaMemcpyAsync) __real_cudaMemcpyAsync;
unsigned __real___cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t);

cudaError_t __wrap_cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ++bitsift::model::calls.graphs;
  return __real_cudaGraphLaunch(graph, stream);
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  ++bitsift::model::calls.kernels;
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}

// What <<<...>>> calls.
unsigned __wrap___cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                            cudaStream_t stream) {
  ++bitsift::model::calls.kernels;
  return __real___cudaPushCallConfiguration(grid, block, shared, stream);
}

cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  ++(kind == cudaMemcpyDeviceToHost ? bitsift::model::calls.downloads
                                    : bitsift::model::calls.uploads);
  return __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
