#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "tests/server/quantize/jobs.h"

namespace bitsift::quantizer {
namespace {

namespace fs = std::filesystem;

std::map<std::string, std::string> FilesIn(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder))
    files[entry.path().filename()] = ReadFile(entry.path()).value();
  return files;
}

TEST(QuantizerTest, RulesOverrideTheBudgetAndTheLastCounts) {
  Job job = DefaultJob("llama");
  job.recipe.embedding_format = ParseFormat("int6").value();
  for (const char* rule : {"v_proj=int8", "layers.1.self_attn.[kv]_proj=keep"})
    job.recipe.rules.push_back(ParseRule(rule).value());
  const Report report = ReportOf(job);
  std::map<std::string, std::string> formats;
  for (const MatrixReport& matrix : report.matrices) formats[matrix.name] = matrix.format;
  EXPECT_EQ(formats["model.layers.0.self_attn.v_proj.weight"], "int8g32");
  EXPECT_EQ(formats["model.layers.1.self_attn.v_proj.weight"], "bf16");
  EXPECT_EQ(formats["model.embed_tokens.weight"], "int6g32");
  EXPECT_EQ(formats["lm_head.weight"], "int4+4g32");
  EXPECT_LE(report.BitsPerWeight(), 5);
}

TEST(QuantizerTest, ACountKeepsTheLayerThatMattersMore) {
  Job job = SeededJob("llama", "none", nullptr);
  std::array<double, 2> losses{};
  for (const int layer : {0, 1}) {
    job.recipe.layers = {1, {layer}};
    losses[layer] = DivergenceOf(job);
  }
  job.recipe.layers = {.count = 1};
  EXPECT_THAT(ReportOf(job).layers, testing::ElementsAre(losses[0] < losses[1] ? 0 : 1));
}

TEST(QuantizerTest, AnExpertWithNoTokensIsRoundedWithAWarning) {
  Job job = SeededJob("mixtral", "gptq,awq,distill", "int8");
  job.windows = {{7}};
  const Report report = ReportOf(job);
  EXPECT_THAT(report.warnings,
              testing::Contains(testing::HasSubstr("layer 0: calibration routed no")));
  EXPECT_LT(report.evaluation->baseline->kl, 0.02);
}

TEST(QuantizerTest, AnExportLoadsAndScoresAsOurOwnFormatDoes) {
  for (const char* format : {"int4g16", "int8row", "fp8row"}) {
    Job job = SeededJob("llama", "gptq", format);
    job.recipe.head_format = ParseFormat("bf16").value();
    job.recipe.rules = {ParseRule("down_proj=int4row").value()};
    const double native = ReportOf(job).evaluation->perplexity;
    job.recipe.container = Container::kCompressedTensors;
    EXPECT_NEAR(ReportOf(job).evaluation->perplexity / native, 1, 0.005) << format;
  }
}

class InterruptionTest : public testing::TestWithParam<const char*> {};

// The last layers of the second read caches and tokens, which must outlast an interruption too.
INSTANTIATE_TEST_SUITE_P(Some, InterruptionTest, testing::Values("qwen3_moe", "gemma4_text"),
                         [](const auto& info) { return info.param; });

TEST_P(InterruptionTest, ThreadsAndInterruptionsChangeNoByte) {
  const TempFolder folder;
  Job job = DefaultJob(GetParam());
  job.output = folder.path() / "whole";
  ASSERT_OK(QuantizeModel(job));

  job.output = folder.path() / "resumed";
  job.threads = 3;
  Job killed = job;
  killed.progress = [](std::string_view task, int64_t done, int64_t /*total*/) {
    if (task == "Quantizing" && done == 6) throw std::runtime_error("killed in the second layer");
  };
  EXPECT_THROW(QuantizeModel(killed).IgnoreError(), std::runtime_error);
  EXPECT_FALSE(exists(job.output));
  Job other = job;
  other.recipe.seed = 1;
  EXPECT_THAT(QuantizeModel(other),
              IsError(absl::StatusCode::kFailedPrecondition, "unfinished run"));

  std::string notes;
  job.note = [&](const std::string& note) { notes += note; };
  ASSERT_OK(QuantizeModel(job));
  EXPECT_THAT(notes, testing::StartsWith("resuming after 1 of"));
  EXPECT_TRUE(FilesIn(job.output) == FilesIn(folder.path() / "whole"));
  EXPECT_FALSE(exists(folder.path() / "resumed.partial"));
}

// A run that was killed in its second layer.
class ResumeTest : public testing::Test {
 protected:
  void SetUp() override {
    job_.output = folder_.path() / "out";
    job_.held_out.clear();
    Job killed = job_;
    killed.progress = [](std::string_view task, int64_t done, int64_t /*total*/) {
      if (task == "Quantizing" && done == 6) throw std::runtime_error("killed");
    };
    ASSERT_THROW(QuantizeModel(killed).IgnoreError(), std::runtime_error);
  }

  static constexpr auto kDataLoss = absl::StatusCode::kDataLoss;
  const TempFolder folder_;
  Job job_ = SeededJob("llama", "gptq,distill", "int4", 2);
};

TEST_F(ResumeTest, NoticesAnyDamage) {
  for (const std::string name :
       {"out.partial/state.safetensors", "out.partial/model/model-00001-of-00003.safetensors"}) {
    const std::string good = ReadFile(folder_.path() / name).value();
    std::vector<std::string> damaged = {"", good.substr(0, good.size() - 1), good + " "};
    // The header's length, its metadata, and the end of the file; then places all through it.
    std::vector<size_t> places = {0, 12, good.size() - 1, good.size() - 100};
    for (int i = 0; i < 20; ++i) places.push_back(RandomBits(1, i) % good.size());
    for (const size_t place : places) damaged.emplace_back(good)[place] ^= 1 << place % 8;
    for (const std::string& bytes : damaged) {
      folder_.Write(name, bytes);
      EXPECT_THAT(QuantizeModel(job_), IsError(kDataLoss, name));
    }
    remove(folder_.path() / name);
    EXPECT_THAT(QuantizeModel(job_), IsError(kDataLoss, name));
    folder_.Write(name, good);
  }
  folder_.Write("out.partial/model/chat_template.jinja", "from an earlier attempt");
  ASSERT_OK(QuantizeModel(job_));
  EXPECT_FALSE(exists(job_.output / "chat_template.jinja"));
}

TEST_F(ResumeTest, NoticesAShardThatIsDamagedWhileItRuns) {
  job_.note = [&](const std::string& /*resuming*/) {
    folder_.Write("out.partial/model/model-00001-of-00003.safetensors", "");
  };
  EXPECT_THAT(QuantizeModel(job_), IsError(kDataLoss, "00003.safetensors is missing or damaged"));
}

TEST_F(ResumeTest, RefusesAnotherDeviceAndKeepsTheWork) {
  Job moved = job_;
  moved.open_device = [] { return OpenDevice("reference", 1).value().backend; };
  EXPECT_THAT(QuantizeModel(moved),
              IsError(absl::StatusCode::kFailedPrecondition, "on the device cpu ("));
  std::string notes;
  job_.note = [&](const std::string& note) { notes += note; };
  job_.open_device = [] { return OpenDevice("cpu", 2).value().backend; };
  ASSERT_OK(QuantizeModel(job_));
  EXPECT_THAT(notes, testing::StartsWith("resuming after 1 of"));
}

TEST(QuantizerTest, RecipesParseAsPeopleTypeThem) {
  EXPECT_TRUE(ParseMethod("gptq, rotate")->stages.rotate);
  EXPECT_THAT(ParseMethod("gptq,"), IsError(kInvalid, "unknown stage"));
  EXPECT_THAT(ParseKeptLayers("7, 0-2,1")->list, testing::ElementsAre(0, 1, 2, 7));
  EXPECT_TRUE(ParseKeptLayers("7")->list.empty());
  for (const char* text : {"", "0", "-1", "3-1", "1-2-3", "a", "0-99999999"})
    EXPECT_THAT(ParseKeptLayers(text), IsError(kInvalid, "expected a count")) << text;
  EXPECT_TRUE(ParseRule("layers.1=keep")->Matches("model.layers.1.mlp.up_proj.weight"));
  EXPECT_FALSE(ParseRule("layers.1=keep")->Matches("model.layers.10.mlp.up_proj.weight"));
}

// Every release must open these folders, so they are never made again.
constexpr std::array kWrittenFolders = {"../native/v1_gpt2", "../native/v1_granitemoe"};

TEST(NativeFormatTest, EveryVersionScoresAsItsDefinitionSays) {
  for (const char* folder : kWrittenFolders) {
    const model::Expected expected = model::ExpectedOf(folder);
    const auto model = model::Load(model::ModelFixture(folder), "reference",
                                   {.kv_type = KvType::kF32, .max_batch = 2});
    EXPECT_LT(model::MeanDifference(model::Score(*model, expected.tokens, 42), expected.logprobs),
              1e-4)
        << folder;
  }
}

TEST(NativeFormatTest, DamageAndNewerVersionsAreRefused) {
  const TempFolder folder;
  auto files = FilesIn(model::ModelFixture(kWrittenFolders[0]));
  for (const auto& [name, contents] : files) folder.Write(name, contents);
  auto& [name, shard] = *files.lower_bound("model-");
  shard.back() ^= 1;
  folder.Write(name, shard);
  EXPECT_THAT(model::TryLoad(folder.path(), "cpu"), IsError(absl::StatusCode::kDataLoss, name));

  Json config = Json::parse(files["config.json"]);
  config["quantization_config"]["format_version"] = 999;
  folder.Write("config.json", config.dump());
  EXPECT_THAT(model::TryLoad(folder.path(), "cpu"),
              IsError(absl::StatusCode::kUnimplemented, "newer"));
}

}  // namespace
}  // namespace bitsift::quantizer
