// Proves from ptxsim's counts of bytes that kernels read only what a step touches.
//
// The simulator writes its counts when a process ends. So each scenario is a disabled test, which
// the real ones run in a process of its own.

#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/devices.h"
#include "tests/kernels/problems.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::model {
namespace {

struct Counts {
  int64_t read = 0;  // distinct bytes of each launch, from the device's memory
  int64_t written = 0;
  int64_t host = 0;
  int64_t routing_instructions = 0;  // of the longest warps that choose experts and sort pairs
  int64_t requested = 0;  // by all loads and stores of the products, so with every rereading
};

// Over all kernels but those that pack weights at load.
Counts CountsOf(const std::string& scenario, const std::string& variables = "") {
  const TempFolder folder;
  const std::filesystem::path profile = folder.path() / "counts";
  setenv("PTXSIM_PROFILE", profile.c_str(), 1);
  setenv("PROGRAM", std::filesystem::read_symlink("/proc/self/exe").c_str(), 1);
  const std::string command = variables +
                              " \"$PROGRAM\" --gtest_brief=1 --gtest_also_run_disabled_tests "
                              "--gtest_filter=Scenario.DISABLED_" +
                              scenario;
  EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  Counts counts;
  std::ifstream lines(profile);
  for (std::string line; std::getline(lines, line);) {
    const Json kernel = Require(ParseJsonObject(line));
    const std::string name = kernel.at("kernel");
    if (name.find("Repack") != std::string::npos) continue;
    counts.read += kernel.at("distinct_bytes_read").get<int64_t>();
    counts.written += kernel.at("distinct_bytes_written").get<int64_t>();
    if (name.find("SmallBatchGemm") != std::string::npos)
      counts.requested += kernel.at("requested_bytes").get<int64_t>();
    if (name.find("DispatchTokens") != std::string::npos)
      counts.routing_instructions += kernel.at("busiest_warp_instructions").get<int64_t>();
    counts.host += kernel.at("host_bytes").get<int64_t>();
  }
  std::printf("%s: %ld bytes read, %ld written, %ld from the host\n", scenario.c_str(), counts.read,
              counts.written, counts.host);
  return counts;
}

// Every token goes to the same two experts.
const ExpertsCase kTwoOf64 = {"", {Codec::kInt4, 32}, 1, 64, 2, 512, 256, 0, true};

int64_t RoutedBytes(const ExpertsCase& spec = kTwoOf64) {
  const QuantFormat up = spec.up_format.value_or(spec.format);
  return spec.choices * (QuantMatrix::BytesOf(spec.format, spec.size, spec.width) +
                         (spec.gated ? QuantMatrix::BytesOf(up, spec.size, spec.width) : 0) +
                         QuantMatrix::BytesOf(spec.format, spec.width, spec.size));
}

std::unique_ptr<Backend> Gpu() { return Require(OpenDevice("cuda", 1)).backend; }

// One token through a model of random weights, `steps` times.
void RunSteps(const Json& changes, const ModelOptions& options, Precision precision,
              Steering steering, int steps = 1) {
  Json config = {{"model_type", "llama"},    {"vocab_size", 1024},
                 {"hidden_size", 256},       {"intermediate_size", 512},
                 {"num_hidden_layers", 2},   {"num_attention_heads", 4},
                 {"num_key_value_heads", 4}, {"max_position_embeddings", 16}};
  config.update(changes);
  const TempFolder folder;
  folder.Write("config.json", config.dump());
  ModelOptions small = options;
  small.weights.quantize = *ParseFormat("int4+4");
  small.weights.random = true;
  small.max_batch = small.step_tokens = 1;
  const auto model = Load(folder.path(), "cuda", small);
  steering.settings.temperature = 0;
  for (int step = 0; step < steps; ++step) {
    ASSERT_NE(SampleOnce(*model, steering, kNoToken, {}, precision).token, kNoToken);
  }
}

const Json kSame = Json::object();
const Json kMixture = {{"model_type", "mixtral"},
                       {"num_key_value_heads", 4},
                       {"num_local_experts", 8},
                       {"intermediate_size", 64}};
const Json kLargeHead = {
    {"vocab_size", 16384}, {"num_hidden_layers", 1}, {"intermediate_size", 64}};
constexpr int64_t kHeadRows = 16384;

ModelOptions QuarterCached() {
  constexpr QuantFormat kFormat{Codec::kInt4Plus4, 32};
  return {.expert_cache_bytes = 4 * (2 * QuantMatrix::BytesOf(kFormat, 64, 256) +
                                     QuantMatrix::BytesOf(kFormat, 256, 64))};
}

// Widths that are no multiples of 128, as gpt-oss and Nemotron have.
const ExpertsCase kClamped = {.format = {Codec::kFp4, 32, ScaleType::kBf16},
                              .tokens = 1,
                              .experts = 8,
                              .choices = 4,
                              .width = 704,
                              .size = 704,
                              .activation = Activation::kClampedSwiglu,
                              .biases = true};
const ExpertsCase kUngated = {.format = {Codec::kInt4, 32},
                              .tokens = 1,
                              .experts = 4,
                              .choices = 2,
                              .width = 448,
                              .size = 1856,
                              .activation = Activation::kReluSquared,
                              .gated = false,
                              .in_place = false,
                              .accumulate = false};
const ExpertsCase kMixed = {.format = {Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset},
                            .tokens = 1,
                            .experts = 4,
                            .choices = 2,
                            .width = 768,
                            .size = 512,
                            .up_format = QuantFormat{Codec::kInt6, 16, ScaleType::kTwoLevel}};

void RunExperts(const ExpertsCase& spec) {
  const auto gpu = Gpu();
  ExpertsProblem problem(*gpu, spec);
  problem.Run();
  ASSERT_OK(gpu->Finish());
}

TEST(Scenario, DISABLED_Clamped) { RunExperts(kClamped); }
TEST(Scenario, DISABLED_Ungated) { RunExperts(kUngated); }
TEST(Scenario, DISABLED_Mixed) { RunExperts(kMixed); }

TEST(Scenario, DISABLED_TwentyTwoOf512) {
  const auto gpu = Gpu();
  DeviceData data(*gpu);
  ExpertsProblem problem(*gpu, {"", {Codec::kInt4, 32}, 1, 512, 22, 16, 16});
  gpu->Run(RouteOp{.tokens = 1,
                   .experts = 512,
                   .logits = data.Put(RandomFloats(512, 1)),
                   .renormalize = true,
                   .routes = problem.op().routes,
                   .scoring = Scoring::kSigmoid,
                   .bias = data.Put(RandomFloats(512, 2))});
  problem.Run();
  ASSERT_OK(gpu->Finish());
}

TEST(Scenario, DISABLED_TwoOf64) { RunExperts(kTwoOf64); }
TEST(Scenario, DISABLED_TwoOf64ForSixteen) {
  ExpertsCase spec = kTwoOf64;
  spec.tokens = 16;
  RunExperts(spec);
}
TEST(Scenario, DISABLED_EightBits) {
  RunSteps(kSame, {}, Precision::kFull, {.wants_logprob = true});
}
TEST(Scenario, DISABLED_FourBits) {
  RunSteps(kSame, {}, Precision::kCoarse, {.wants_logprob = true});
}
TEST(Scenario, DISABLED_CachedOnce) {
  RunSteps(kMixture, QuarterCached(), Precision::kFull, {.wants_logprob = true});
}
TEST(Scenario, DISABLED_CachedTwice) {
  RunSteps(kMixture, QuarterCached(), Precision::kFull, {.wants_logprob = true}, 2);
}
TEST(Scenario, DISABLED_WholeHead) {
  RunSteps(kLargeHead, {}, Precision::kFull, {.wants_logprob = true});
}
TEST(Scenario, DISABLED_SelectiveHead) { RunSteps(kLargeHead, {}, Precision::kFull, {}); }

const ModelOptions kF16Head = {.weights = {.quantize_head = QuantFormat{Codec::kF16}}};

TEST(Scenario, DISABLED_WholeF16Head) {
  RunSteps(kLargeHead, kF16Head, Precision::kFull, {.wants_logprob = true});
}
TEST(Scenario, DISABLED_CopyOfF16Head) { RunSteps(kLargeHead, kF16Head, Precision::kFull, {}); }

TEST(Scenario, DISABLED_AllowedTokens) {
  RunSteps(kLargeHead, {}, Precision::kFull,
           {.wants_logprob = true, .allowed_tokens = {3, 900, 16000}});
}

// A layer of a published model's sizes, beside an MLP and a vocabulary too small to matter.
struct BlockCase {
  const char* config;
  int64_t state_bytes;  // that a step at the end of the context must move
};
constexpr int64_t kBlockContext = 8192;
const std::map<std::string, BlockCase> kBlockCases = {
    {"DeltaNet",  // Qwen3.5-0.8B
     {R"({"model_type": "qwen3_5_text", "hidden_size": 1024, "num_attention_heads": 8,
          "linear_num_value_heads": 16})",
      int64_t{2} * 4 * (16 * 128 * 128 + 3 * 6144)}},
    {"GatedAttention",  // Qwen3.5-35B-A3B
     {R"({"model_type": "qwen3_5_text", "hidden_size": 2048, "num_attention_heads": 16,
          "num_key_value_heads": 2, "full_attention_interval": 1})",
      kBlockContext * 2 * 2 * 2 * 256}},
    {"ShortConv",  // LFM2-350M
     {R"({"model_type": "lfm2", "hidden_size": 1024, "num_attention_heads": 16,
          "layer_types": ["conv"], "block_auto_adjust_ff_dim": false})",
      int64_t{2} * 4 * 2 * 1024}},
    {"Mamba2",  // Nemotron 3 Nano
     {R"({"model_type": "nemotron_h", "hidden_size": 2688, "num_attention_heads": 32,
          "hybrid_override_pattern": "M", "mamba_num_heads": 64})",
      int64_t{2} * 4 * (64 * 64 * 128 + 3 * 6144)}},
    {"WideHeads",  // Gemma 4 E2B
     {R"({"model_type": "gemma4_text", "hidden_size": 1536, "num_attention_heads": 8,
          "num_key_value_heads": 1, "vocab_size_per_layer_input": 16})",
      kBlockContext * 2 * 2 * 512}},
    {"Sinks",  // gpt-oss
     {R"({"model_type": "gpt_oss", "hidden_size": 2880, "num_attention_heads": 64,
          "num_local_experts": 4, "layer_types": ["full_attention"]})",
      kBlockContext * 2 * 2 * 8 * 64}},
    {"Latent",  // GLM-4.7-Flash
     {R"({"model_type": "glm4_moe_lite", "hidden_size": 2048, "num_attention_heads": 20})",
      kBlockContext * 2 * 576}},
    {"LatentOf128Heads",  // DeepSeek V3
     {R"({"model_type": "deepseek_v3", "hidden_size": 7168, "num_attention_heads": 128})",
      kBlockContext * 2 * 576}},
};

const WeightOptions kRandomInt4 = {.quantize = QuantFormat{Codec::kInt4, 32}, .random = true};

void WriteBlockConfig(const BlockCase& block, const TempFolder& folder) {
  Json config = Json::parse(block.config);
  config.update({{"vocab_size", 16},
                 {"intermediate_size", 64},
                 {"num_hidden_layers", 1},
                 {"tie_word_embeddings", true},
                 {"max_position_embeddings", kBlockContext}});
  folder.Write("config.json", config.dump());
}

// No earlier step has filled the cache, which changes no count.
TEST(Scenario, DISABLED_Block) {
  const TempFolder folder;
  WriteBlockConfig(kBlockCases.at(std::getenv("BLOCK")), folder);
  const auto model =
      Load(folder.path(), "cuda",
           {.weights = kRandomInt4, .context = kBlockContext, .max_batch = 1, .step_tokens = 1});
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model->limits());
  builder.AddRun(0, kBlockContext - 1, std::array{1});
  builder.AddSample(0, &scored, 1);
  EXPECT_EQ(RunStep(*model, builder).size(), 1);
}

class CountsTest : public testing::Test {
 protected:
  void SetUp() override {
    const absl::StatusOr<OpenedDevice> gpu = OpenDevice("cuda", 1);
    if (!gpu.ok() || gpu->backend->device().description.find("ptxsim") == std::string::npos) {
      GTEST_SKIP() << "only ptxsim counts bytes";
    }
  }
};

TEST_F(CountsTest, ExpertsReadOnlyTheRoutedOnesAndWriteNoDenseWeights) {
  const Counts counts = CountsOf("TwoOf64");
  EXPECT_GE(counts.read, RoutedBytes());
  EXPECT_LE(counts.read, 1.05 * RoutedBytes());
  // Even one matrix in f16 would be more than half of the packed bytes.
  EXPECT_LE(counts.written, 0.05 * RoutedBytes());
}

TEST_F(CountsTest, EveryKindOfExpertsMovesLittleBesidesItsWeights) {
  for (const auto& [scenario, spec] :
       {std::pair{"Clamped", kClamped}, {"Ungated", kUngated}, {"Mixed", kMixed}}) {
    const Counts counts = CountsOf(scenario);
    EXPECT_GE(counts.read, RoutedBytes(spec)) << scenario;
    EXPECT_LE(counts.read + counts.written, 1.1 * RoutedBytes(spec)) << scenario;
  }
}

TEST_F(CountsTest, ADecodeStepOfEachBlockMovesLittleBesidesItsWeightsAndState) {
  for (const auto& [name, block] : kBlockCases) {
    const TempFolder folder;
    WriteBlockConfig(block, folder);
    int64_t needed = block.state_bytes;
    const ModelSummary summary = Require(InspectModel(folder.path(), kRandomInt4));
    for (const TensorSummary& tensor : summary.tensors) needed += tensor.bytes;
    setenv("BLOCK", name.c_str(), 1);
    const Counts counts = CountsOf("Block");
    const double ratio =
        static_cast<double>(counts.read + counts.written) / static_cast<double>(needed);
    std::printf("%s: %.3f\n", name.c_str(), ratio);
    EXPECT_GT(ratio, 0.98) << name;
    EXPECT_LT(ratio, 1.1) << name;
  }
}

// Everything else in the step waits for these two kernels, of one block each. A scan of all the
// experts for each choice would take over 3,000 instructions.
TEST_F(CountsTest, RoutingAmongManyExpertsIsShort) {
  const int64_t instructions = CountsOf("TwentyTwoOf512").routing_instructions;
  EXPECT_GT(instructions, 500);
  EXPECT_LT(instructions, 2000);
}

// For each 64 rows, a block also loads 16 tokens' inputs, which are 8/9 as large, and stores sums.
// That leaves no room for a second reading. On a larger GPU, split-K's sums would outweigh experts
// this small.
TEST_F(CountsTest, ASmallBatchReadsEachRoutedExpertOnce) {
  const int64_t requested = CountsOf("TwoOf64ForSixteen", "PTXSIM_SMS=8").requested;
  EXPECT_GT(requested, (1 + 8.0 / 9) * 0.95 * RoutedBytes());
  EXPECT_LT(requested, (2 + 8.0 / 9) * 0.95 * RoutedBytes());
}

TEST_F(CountsTest, AFourBitStepReadsLittleOverHalfOfAnEightBitOne) {
  EXPECT_LT(CountsOf("FourBits").read, 0.6 * CountsOf("EightBits").read);
}

TEST_F(CountsTest, ARepeatedStepReadsNoExpertFromTheHost) {
  const int64_t first_step = CountsOf("CachedOnce").host;
  EXPECT_EQ(first_step, QuarterCached().expert_cache_bytes);
  EXPECT_EQ(CountsOf("CachedTwice").host, first_step);
}

TEST_F(CountsTest, TheHeadIsReadOnlyAsFarAsASampleNeedsIt) {
  const int64_t head = QuantMatrix::BytesOf({Codec::kInt4Plus4, 32}, kHeadRows, 256);
  const int64_t whole = CountsOf("WholeHead").read;
  EXPECT_GT(whole - CountsOf("SelectiveHead").read, 0.4 * head);
  EXPECT_GT(whole - CountsOf("AllowedTokens").read, 0.99 * head);
}

// The copy is 29% of the head, and its scales 3%.
TEST_F(CountsTest, AScanOfACopyReadsAThirdOfAnF16Head) {
  const int64_t head = QuantMatrix::BytesOf({Codec::kF16}, kHeadRows, 256);
  EXPECT_GT(CountsOf("WholeF16Head").read - CountsOf("CopyOfF16Head").read, 0.62 * head);
}

}  // namespace
}  // namespace bitsift::model
