// Each stage on each family, and what a family refuses.

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "server/checkpoint/safetensors/writing.h"
#include "server/quantize/run/workbench.h"
#include "tests/server/quantize/jobs.h"

namespace bitsift::quantizer {
namespace {

constexpr auto kRefused = absl::StatusCode::kUnimplemented;

std::vector<float> ScoresOf(const std::filesystem::path& folder, const std::vector<int32_t>& tokens,
                            const model::WeightOptions& weights = {}) {
  const auto model =
      model::Load(folder, "cpu", {.weights = weights, .kv_type = KvType::kF32, .max_batch = 2});
  return model::Score(*model, tokens, 42);
}

auto NearEach(float tolerance, const std::vector<float>& expected) {
  return testing::Pointwise(testing::FloatNear(tolerance), expected);
}

// A copy of a model whose tokens go to every expert. Otherwise the least rounding may change a
// token's experts, which costs far more than the rounding itself.
std::filesystem::path WithoutRouting(const std::filesystem::path& model, const TempFolder& folder) {
  Json config = ReadJsonObject(model / "config.json").value();
  const model::ModelSpec spec = model::ParseModelSpec(config).value();
  const auto mixtures = model::BlocksOf<model::MixtureSpec>(spec);
  if (mixtures.empty()) return model;
  Json& section = config.contains("text_config") ? config["text_config"] : config;
  section["num_experts_per_tok"] = section["top_k_experts"] = mixtures[0]->experts;
  section["n_group"] = section["topk_group"] = 1;
  std::filesystem::path unrouted = folder.path() / ("unrouted_" + model.filename().string());
  std::filesystem::copy(model, unrouted);
  folder.Write((unrouted.filename() / "config.json").string(), config.dump());
  return unrouted;
}

class QuantizeFamilyTest : public testing::TestWithParam<const char*> {
 protected:
  std::vector<float> ScoresAfter(Job job) const {
    job.output = folder_.path() / "model";
    job.held_out.clear();
    EXPECT_EQ(QuantizeModel(job).status(), absl::OkStatus());
    return ScoresOf(job.output, expected_.tokens);
  }

  const TempFolder folder_;
  const model::Expected expected_ = model::ExpectedOf(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, QuantizeFamilyTest, testing::ValuesIn(AllFamilies()),
                         [](const auto& info) { return info.param; });

// Calibration takes every window through one layer before the next, so another window comes between
// any two layers of this one.
TEST_P(QuantizeFamilyTest, CalibrationSeesTheActivationsOfTransformers) {
  const auto source = model::WeightSource::Open(model::ModelFixture(GetParam()), {}).value();
  ThreadPool pool(1);
  const HostModel host(source, {}, pool);
  const std::span tokens(expected_.tokens);
  const auto bench =
      Workbench::Create(OpenDevice("cpu", 1).value().backend, host.spec(),
                        static_cast<int>(tokens.size()), pool, host.ViewPerLayerEmbedding().value())
          .value();
  const HostModules ends = host.ReadEnds().value();
  std::array windows = {Embed(host.spec(), ends, tokens),
                        Embed(host.spec(), ends, tokens.subspan(9))};
  for (int layer = 0; layer < host.spec().layer_count(); ++layer) {
    const DeviceModules weights = bench->Upload(host.ReadLayer(layer).value()).value();
    for (int block = 0; block < std::ssize(host.spec().layers[layer].blocks); ++block) {
      // The blocks of a parallel layer cannot run one by one.
      if (host.spec().layers[layer].wiring == model::Wiring::kParallel) {
        for (Window& window : windows) bench->RunLayer(layer, weights, window);
        break;
      }
      for (Window& window : windows) bench->RunBlock({layer, block}, weights, window);
    }
  }
  const Matrix logits = bench->Logits(bench->Upload(ends).value(), windows[0].residual);
  std::vector<float> scores;
  for (int64_t i = 0; i + 1 < logits.rows(); ++i)
    scores.push_back(logits(i, tokens[i + 1]) - std::log(logits.row(i).array().exp().sum()));
  EXPECT_LT(model::MeanDifference(scores, expected_.logprobs), 5e-3);  // its KV cache has 16 bits
}

TEST_P(QuantizeFamilyTest, InFloatsTheDefaultStagesLeaveTheScoresOfTransformers) {
  Job job = SeededJob(GetParam(), "default", nullptr, 2);
  job.recipe.rules = {ParseRule("*=f32").value()};
  const std::vector<float> scores = ScoresAfter(job);
  EXPECT_THAT(scores, NearEach(1e-3F, expected_.logprobs));
  EXPECT_LT(model::MeanDifference(scores, expected_.logprobs), 1e-4);
}

TEST_P(QuantizeFamilyTest, PlainRoundingIsThatOfALoad) {
  Job job = SeededJob(GetParam(), "round", "int8", 0);
  job.recipe.head_format = QuantFormat{Codec::kF32};
  EXPECT_EQ(ScoresAfter(job),
            ScoresOf(job.model, expected_.tokens, {job.recipe.format, job.recipe.head_format}));
}

TEST_P(QuantizeFamilyTest, RescalingLeavesTheFunction) {
  Job job = SeededJob(GetParam(), "smoothquant,awq", "fp12", 2);
  job.model = WithoutRouting(job.model, folder_);
  job.recipe.rules = {ParseRule("*=fp12").value()};
  EXPECT_LT(DivergenceOf(job), 2e-3);
}

TEST_P(QuantizeFamilyTest, CalibrationBeatsRounding) {
  EXPECT_LT(DivergenceOf(SeededJob(GetParam(), "gptq,distill", "int3", 48)),
            DivergenceOf(SeededJob(GetParam(), "round", "int3", 48)));
}

TEST_P(QuantizeFamilyTest, ASmallerModelLoadsAndDistillationHelpsIt) {
  Job job = SeededJob(GetParam(), "distill", nullptr, 48);
  job.recipe.pruned_share = 0.25;
  job.recipe.layers = LaterLayers(job.model);
  const Report distilled = ReportOf(job);
  job.recipe.stages.distill = false;
  EXPECT_LT(distilled.evaluation->baseline->kl, DivergenceOf(job));
  EXPECT_LT(distilled.bytes, distilled.original_bytes);
}

TEST_P(QuantizeFamilyTest, TheBudgetIsSpentAndNotPassed) {
  const Report report = ReportOf(DefaultJob(GetParam()));
  EXPECT_THAT(report.BitsPerWeight(), testing::AllOf(testing::Gt(4.8), testing::Le(5)));
  std::set<std::string> names;
  for (const MatrixReport& matrix : report.matrices)
    EXPECT_TRUE(names.insert(matrix.name).second) << matrix.name;
}

absl::StatusOr<Outcome> Attempt(Job job) {
  const TempFolder folder;
  job.output = folder.path() / "model";
  job.held_out.clear();
  absl::StatusOr<Outcome> outcome = QuantizeModel(job);
  if (!outcome.ok()) {
    EXPECT_TRUE(is_empty(folder.path())) << "a refusal comes before any work";
  }
  return outcome;
}

TEST(FamilyLimitsTest, AnMtpHeadIsLeftOutWithAWarning) {
  const TempFolder folder;
  Job job = SeededJob("glm4_moe", "rotate", "int8", 0);
  job.model = FixturePath("mtp/glm4_moe");
  job.output = folder.path() / "model";
  EXPECT_THAT(QuantizeModel(job).value().report.warnings,
              testing::Contains(testing::HasSubstr("the MTP head was left out")));
  EXPECT_THAT(model::TryLoad(job.output, "cpu", {.speculation = model::Speculation::kMtp}).status(),
              IsError(kInvalid, "the checkpoint has none"));
}

TEST(FamilyLimitsTest, RotationSaysWhatItLeaves) {
  const auto warnings_of = [](const char* family, const char* method) {
    return Attempt(SeededJob(family, method, "int8", 0)).value().report.warnings;
  };
  using testing::Contains;
  using testing::HasSubstr;
  EXPECT_THAT(warnings_of("laguna", "rotate"), testing::Not(Contains(HasSubstr("rotated"))));
  EXPECT_THAT(warnings_of("olmo3", "rotate"), Contains(HasSubstr("only attention's values")));
  EXPECT_THAT(warnings_of("qwen3_5", "rotate"), Contains(HasSubstr("in 1 of 1 layers")));
  EXPECT_THAT(warnings_of("gemma4", "rotate"), Contains(HasSubstr("in 1 of 2 layers")));
  EXPECT_THAT(warnings_of("muse_glimmer", "default"), Contains(HasSubstr("rotate was left out")));
  EXPECT_THAT(Attempt(SeededJob("muse_glimmer", "rotate,gptq", "int8", 1)),
              IsError(kRefused, "leave out rotate"));
}

TEST(FamilyLimitsTest, LayersGoOnlyIfTheRestLoadAsTheyWere) {
  std::vector<std::string> fixed;
  for (const char* family : AllFamilies()) {
    if (LaterLayers(model::ModelFixture(family)).count == 0) fixed.emplace_back(family);
  }
  EXPECT_THAT(fixed, testing::ElementsAre("gpt2", "gemma4_text"));

  for (const auto& [family, layers, reason] : std::to_array<std::array<const char*, 3>>(
           {{"gpt2", "1,", "layer 1 would load with other settings"},
            {"gemma4", "0,", "layer 0 would load with other settings"},
            {"nemotron_h", "1,3", "an M or a * among them"},
            {"gemma4_text", "0-1", "share a KV cache"},
            {"gemma4_text", "3", "share a KV cache"}})) {
    Job job = SeededJob(family, "none", nullptr, 1);
    job.recipe.layers = ParseKeptLayers(layers).value();
    const absl::Status status = Attempt(job).status();
    EXPECT_THAT(status, IsError(kRefused, "--keep-layers: ")) << family;
    EXPECT_THAT(status, IsError(kRefused, reason));
  }
  for (const auto& [family, layer] : {std::pair{"gpt2", 0}, std::pair{"gemma4", 1}}) {
    Job job = SeededJob(family, "none", nullptr, 1);
    job.recipe.layers = {.count = 1};
    EXPECT_THAT(Attempt(job).value().report.layers, testing::ElementsAre(layer));
  }
}

// Published files often give a rule in place of the fixtures' lists.
TEST(FamilyLimitsTest, RulesThatCountLayersAreWrittenOut) {
  struct Case {
    const char* family;
    const char* patch;
    std::vector<int> layers;
  };
  for (const auto& [family, patch, layers] : std::to_array<Case>(
           {{"qwen3_next", R"({"layer_types": null, "full_attention_interval": 2})", {1, 2}},
            {"lfm2", R"({"layer_types": null, "full_attn_idxs": [1]})", {1, 2}},
            {"nemotron_h",
             R"({"layers_block_type": null, "hybrid_override_pattern": "ME*-M"})",
             {1, 2, 4}},
            {"glm4_moe_lite", R"({"mlp_layer_types": null})", {1}}})) {
    Json config = ReadJsonObject(model::ModelFixture(family) / "config.json").value();
    config.merge_patch(Json::parse(patch));
    EXPECT_EQ(OutputSpec(config, model::ParseModelSpec(config).value(), 0.5, layers).status(),
              absl::OkStatus())
        << family;
  }
}

std::set<std::string> StoredNames(const std::filesystem::path& folder) {
  const checkpoint::TensorFiles stored = checkpoint::TensorFiles::Open(folder).value();
  std::set<std::string> names;
  for (const auto& [name, tensor] : stored.tensors) names.insert(name);
  return names;
}

TEST(FamilyLimitsTest, AnExportHasTheOriginalsNamesOrIsRefused) {
  const std::set<std::string> exportable = {"smollm3",  "olmo3",      "granite",
                                            "glm4_moe", "minimax_m2", "laguna"};
  const TempFolder folder;
  const auto check = [&](const auto& families) {
    for (const char* family : families) {
      Job job = SeededJob(family, "none", nullptr, 0);
      job.recipe.container = Container::kCompressedTensors;
      if (!exportable.contains(family)) {
        EXPECT_THAT(Attempt(job), IsError(kRefused, "cannot be exported")) << family;
        continue;
      }
      job.output = folder.path() / family;
      ASSERT_OK(QuantizeModel(job));
      EXPECT_EQ(StoredNames(job.output), StoredNames(job.model));
      job = SeededJob(family, "round", "fp8row", 1);
      job.model = WithoutRouting(job.model, folder);
      job.recipe.container = Container::kCompressedTensors;
      EXPECT_LT(DivergenceOf(job), 0.02) << family;
    }
  };
  check(model::kHybridFamilies);
  check(model::kLatentFamilies);
  check(model::kRecentFamilies);
}

// gpt-oss's published experts are as wide as its residual stream, unlike the fixture's.
std::filesystem::path WriteSquareExperts(const TempFolder& folder) {
  Json config = ReadJsonObject(model::ModelFixture("gpt_oss") / "config.json").value();
  config["intermediate_size"] = config["hidden_size"];
  const std::filesystem::path model =
      folder.Write("square/config.json", config.dump()).parent_path();
  TensorBundle bundle;
  for (const model::TensorSpec& spec : model::ListTensors(model::ParseModelSpec(config).value())) {
    std::vector<int64_t> shape = spec.StoredShape();
    if (spec.transposed) std::swap(shape[1], shape[2]);
    const QuantMatrix values = QuantMatrix::Random(
        {Codec::kF32}, 1, spec.rows * spec.columns,
        spec.role == model::TensorRole::kVector ? 1 : 0.15F, bundle.tensors().size());
    std::ranges::copy(values.codes(0), bundle.Add(spec.name, "F32", sizeof(float), shape).begin());
  }
  EXPECT_EQ(checkpoint::WriteSafetensors(model / "model.safetensors", bundle.tensors()),
            absl::OkStatus());
  return model;
}

TEST(FamilyLimitsTest, EitherTransposedStackMayStayInFloats) {
  const TempFolder folder;
  for (const std::filesystem::path& model :
       {WriteSquareExperts(folder), model::ModelFixture("gpt_oss"),
        model::ModelFixture("qwen3_vl_moe")}) {
    for (const char* rule : {"gate_up_proj=fp12", "down_proj=fp12"}) {
      Job job = SeededJob("gpt_oss", "none", nullptr, 1);
      job.model = model;
      job.recipe.rules = {ParseRule(rule).value()};
      EXPECT_LT(DivergenceOf(job), 2e-3) << model << rule;
    }
  }
}

TEST(FamilyLimitsTest, GatesStayInFloatsAndThePerLayerTableGetsEightBits) {
  const auto format_of = [](const Report& report, const char* module) {
    return std::ranges::find_if(
               report.matrices,
               [&](const MatrixReport& matrix) { return absl::StrContains(matrix.name, module); })
        ->format;
  };
  const Report hybrid = Attempt(SeededJob("qwen3_next", "round", "int3", 0)).value().report;
  EXPECT_EQ(format_of(hybrid, "in_proj_qkvz"), "int3g32");
  EXPECT_EQ(format_of(hybrid, "in_proj_ba"), "f16");
  EXPECT_EQ(format_of(hybrid, "shared_expert_gate"), "f16");
  Job job = SeededJob("gemma4_text", "round", "int3", 0);
  EXPECT_EQ(format_of(Attempt(job).value().report, "embed_tokens_per_layer"), "int8g32");
  job.recipe.rules = {ParseRule("embed_tokens_per_layer=int4g32").value()};
  EXPECT_EQ(format_of(Attempt(job).value().report, "embed_tokens_per_layer"), "int4g32");
}

}  // namespace
}  // namespace bitsift::quantizer
