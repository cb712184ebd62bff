// Checkpoints that other tools quantized, against what those tools decode.

#include <bit>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "kernels/quant/float_formats.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/common/model_files.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"
#include "tests/server/model/quantized_fixtures.h"

namespace bitsift::model {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;

constexpr const char* kDown = "model.layers.0.mlp.down_proj.weight";
constexpr auto kUnsupported = absl::StatusCode::kUnimplemented;

std::filesystem::path FolderOf(const std::string& fixture) {
  return ModelFixture(Quantized(fixture));
}

// The CRC-32 of the weights as floats, with no sign on a zero.
uint32_t Checksum(const QuantMatrix& matrix, bool in_bf16) {
  uint32_t crc = ~0U;
  std::vector<float> values(matrix.columns());
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    matrix.DecodeRow(row, values);
    for (const float value : values) {
      crc ^= std::bit_cast<uint32_t>((in_bf16 ? Bf16ToFloat(FloatToBf16(value)) : value) + 0.0F);
      for (int bit = 0; bit < 32; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
    }
  }
  return ~crc;
}

// The same for each quantized module.
Json Checksums(const std::filesystem::path& folder, bool in_bf16 = false) {
  const checkpoint::Checkpoint checkpoint = checkpoint::OpenCheckpoint(folder).value();
  ThreadPool pool(2);
  Json checksums;
  for (const auto& [name, weight] : checkpoint.weights) {
    if (!IsQuantized(weight.format.codec)) continue;
    const QuantMatrix matrix = weight.import(pool).value();
    EXPECT_EQ(matrix.format(), weight.format);
    checksums[name.substr(0, name.rfind('.'))] = Checksum(matrix, in_bf16);
  }
  return checksums;
}

void ExpectWeightsOf(const std::string& fixture, const std::filesystem::path& folder) {
  const Json expected = ReadJsonObject(FolderOf(fixture) / "expected.json").value();
  EXPECT_EQ(Checksums(folder, expected["compared_in"] == "bf16").dump(1),
            expected["checksums"].dump(1));
}

std::vector<std::string> Notes(const std::filesystem::path& folder) {
  return checkpoint::OpenCheckpoint(folder).value().notes;
}

class ImportedCopy : public ModelCopy {
 public:
  explicit ImportedCopy(const std::string& fixture) : ModelCopy(FolderOf(fixture)) {
    for (const char* file : checkpoint::kQuantizationFiles) {
      if (config.contains("quantization_config")) break;
      if (const auto text = ReadFile(FolderOf(fixture) / file); text.ok())
        folder.Write(file, *text);
    }
  }

  Json& settings() { return config["quantization_config"]; }
  Tensor& Down(const std::string& part) { return tensors["model.layers.0.mlp.down_proj." + part]; }
  void Erase(const std::string& part) { tensors.erase("model.layers.0.mlp.down_proj." + part); }
  absl::Status LoadStatus() const { return TryLoad(Save(), "cpu").status(); }

  template <typename T>
  void Set(const std::string& part, int index, T value) {
    std::memcpy(&Down(part).data.at(index * sizeof(T)), &value, sizeof(T));
  }
};

class ImportTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Formats, ImportTest, testing::ValuesIn(kQuantizedFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(ImportTest, DecodesAsItsOwnLibraryDoes) {
  ExpectWeightsOf(GetParam(), FolderOf(GetParam()));
}

TEST_P(ImportTest, ScoresAsTheDecodedWeightsDo) {
  const Expected expected = ExpectedOf(Quantized(GetParam()));
  const ModelOptions options{.kv_type = KvType::kF32};
  EXPECT_THAT(Score(*Load(FolderOf(GetParam()), "reference", options), expected.tokens, 42),
              Pointwise(FloatNear(1e-4), expected.logprobs));
}

TEST_P(ImportTest, ReadsModulesThatAreUnalignedAndSplitOverShards) {
  ExpectWeightsOf(GetParam(), ImportedCopy(GetParam()).Save(3));
}

// Each has half its data and a shape to match, or is gone.
TEST_P(ImportTest, RefusesAModuleWithATensorThatIsShortOrMissing) {
  ImportedCopy copy(GetParam());
  const checkpoint::Checkpoint checkpoint =
      checkpoint::OpenCheckpoint(FolderOf(GetParam())).value();
  const auto is_quantized = [](const auto& entry) {
    return IsQuantized(entry.second.format.codec);
  };
  const std::string weight = std::ranges::find_if(checkpoint.weights, is_quantized)->first;
  const std::string module = weight.substr(0, weight.rfind('.'));
  int damaged = 0;
  for (const auto& [name, whole] : std::map(copy.tensors)) {
    if (!name.starts_with(module)) continue;
    const std::string part = name.substr(std::min(module.size() + 1, name.size()));
    if (part == "bias" || part == "activation_scale" || part.starts_with("input_")) continue;
    for (size_t axis = 0; axis < whole.shape.size(); ++axis) {
      if (whole.shape[axis] % 2 != 0) continue;
      copy.tensors[name].shape[axis] /= 2;
      copy.tensors[name].data.resize(whole.data.size() / 2);
      EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "")) << name << ", axis " << axis;
      copy.tensors[name] = whole;
      ++damaged;
    }
    if (part == "pre_quant_scale") continue;
    copy.tensors.erase(name);
    EXPECT_TRUE(part == "g_idx" || !copy.LoadStatus().ok()) << name;
    copy.tensors[name] = whole;
  }
  EXPECT_GE(damaged, 2);
}

TEST(Importers, TheListOfFixturesIsWhole) {
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(FixturePath("quantized"))),
            kQuantizedFixtures.size());
}

TEST(Importers, RefuseFromTheSettingsAlone) {
  struct Case {
    const char* fixture;
    const char* patch;
    const char* named;
  };
  const Case cases[] = {
      {"gptq_4bit", R"({"quant_method": "exl2", "method": null})", "\"exl2\""},
      {"gptq_4bit", R"({"quant_method": "aqlm"})", "\"aqlm\""},
      {"gptq_4bit", R"({"checkpoint_format": "marlin"})", "\"marlin\""},
      {"gptq_4bit", R"({"format": "BITBLAS"})", "\"BITBLAS\""},
      {"gptq_4bit", R"({"format": "gptq_p"})", "\"gptq_p\""},
      {"gptq_4bit", R"({"is_marlin_format": true})", "marlin"},
      {"gptq_4bit", R"({"rotation": "hadamard"})", "rotation"},
      {"gptq_4bit", R"({"adapter": {"rank": 8}})", "adapter"},
      {"gptq_4bit", R"({"bits": 5})", "\"bits\": 5"},
      {"gptq_4bit", R"({"group_size": 8})", "groups of 8"},
      {"gptq_4bit", R"({"dynamic": {".*up_proj": {"bits": 6}}})", "up_proj\": \"bits\": 6"},
      {"awq", R"({"version": "GEMV"})", "\"GEMV\""},
      {"awq", R"({"version": "gemv_fast"})", "\"gemv_fast\""},
      {"awq", R"({"backend": "llm-awq"})", "llm-awq"},
      {"awq", R"({"bits": 8})", "\"bits\": 8"},
      {"ct_nvfp4", R"({"config_groups": {"group_0": {"format": "marlin-24"}}})", "marlin-24"},
      {"ct_nvfp4", R"({"config_groups": {"group_0": {"format": "dense"}}})", "\"dense\""},
      {"ct_nvfp4", R"({"config_groups": {"group_0": {"weights": {"num_bits": 6}}}})", "6 bits"},
      {"ct_nvfp4", R"({"config_groups": {"group_0": {"weights": {"type": "codebook"}}}})",
       "codebook"},
      {"ct_nvfp4", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24-bitmask"},
      {"ct_nvfp4", R"({"transform_config": {"config_groups": {"R4": {"apply":
          [{"location": "weight_input"}, {"location": "input"}]}}}})",
       "rotation"},
      {"fp8_block", R"({"expert_dtype": "fp4"})", "\"fp4\""},
      {"fp8_block", R"({"weight_scale_semantics": "inverse"})", "dividing"},
      {"modelopt_nvfp4", R"({"quant_algo": "NVFP4_SVD"})", "NVFP4_SVD"},
      {"modelopt_nvfp4", R"({"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}})", "W4A8_AWQ"},
      {"modelopt_nvfp4", R"({"has_zero_point": true})", "zero points"},
      {"bnb_fp4", R"({"load_in_8bit": true})", "LLM.int8"},
  };
  for (const auto& [fixture, patch, named] : cases) {
    Json config = ReadJsonObject(FolderOf(fixture) / "config.json").value();
    config["quantization_config"].merge_patch(Json::parse(patch));
    const TempFolder folder;
    folder.Write("config.json", config.dump());
    EXPECT_THAT(CheckModelConfig(folder.path()), IsError(kUnsupported, named)) << patch;
  }
}

TEST(Importers, NameMlxWhichStatesNoMethod) {
  ImportedCopy copy("awq");
  copy.config["quantization"] = copy.settings() = {{"bits", 4}, {"group_size", 64}};
  EXPECT_THAT(copy.LoadStatus(), IsError(kUnsupported, "\"mlx\""));
}

TEST(Importers, RefuseScalesThatAreNoNumbers) {
  // Bytes of all ones are NaN in every type.
  const std::pair<const char*, const char*> cases[] = {{"gptq_4bit", "scales"},
                                                       {"awq", "scales"},
                                                       {"ct_int4", "weight_scale"},
                                                       {"ct_mxfp4", "weight_scale"},
                                                       {"ct_nvfp4", "weight_scale"},
                                                       {"ct_nvfp4", "weight_global_scale"},
                                                       {"fp8_block", "weight"},
                                                       {"fp8_block", "weight_scale_inv"},
                                                       {"fp8_tensor", "weight_scale"},
                                                       {"modelopt_nvfp4", "weight_scale_2"},
                                                       {"modelopt_int8_smooth", "pre_quant_scale"},
                                                       {"bnb_fp4", "weight.absmax"},
                                                       {"bnb_nf4_nested", "weight.nested_absmax"}};
  for (const auto& [fixture, part] : cases) {
    ImportedCopy copy(fixture);
    copy.Set(part, 0, ~0U);
    EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "down_proj")) << fixture << " " << part;
  }
}

TEST(Importers, GiveOneNoteForUnusedScales) {
  EXPECT_THAT(Notes(FolderOf("fp8_tensor")), ElementsAre(HasSubstr("unused (9 stored scales)")));
  EXPECT_THAT(Notes(FolderOf("modelopt_fp8")), ElementsAre(HasSubstr("unused (9 stored scales)")));
  EXPECT_THAT(Notes(FolderOf("fp8_block")), ElementsAre(HasSubstr("activations")));
  for (const char* fixture : {"gptq_act_order", "autogptq", "awq", "ct_int4", "bnb_fp4"}) {
    EXPECT_THAT(Notes(FolderOf(fixture)), IsEmpty()) << fixture;
  }
}

TEST(Importers, NoteSettingsThatNoWeightFollows) {
  ModelCopy copy(ModelFixture("llama"));
  copy.config["quantization_config"] = {{"load_in_4bit", true}};
  EXPECT_THAT(Notes(copy.Save()), ElementsAre(HasSubstr("no weight is stored that way")));
}

TEST(Importers, ReadSideFilesAsWindowsSavesThem) {
  for (const auto& [fixture, file] : {std::pair("autogptq", "quantize_config.json"),
                                      std::pair("modelopt_fp8", "hf_quant_config.json")}) {
    const ImportedCopy copy(fixture);
    const std::string text = ReadFile(FolderOf(fixture) / file).value();
    copy.folder.Write(file, "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}}));
    ExpectWeightsOf(fixture, copy.Save());
  }
}

TEST(Importers, ReadSettingsUnderTheirOldNames) {
  ImportedCopy awq("awq");
  awq.config.erase("quantization_config");
  awq.folder.Write("quant_config.json",
                   R"({"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"})");
  ExpectWeightsOf("awq", awq.Save());

  ImportedCopy compressed("ct_int8");
  compressed.config["compression_config"] = Json(compressed.settings());
  compressed.config.erase("quantization_config");
  compressed.folder.Write("quantize_config.json", R"({"bits": 5})");
  ExpectWeightsOf("ct_int8", compressed.Save());
}

TEST(Gptq, RefusesSettingsThatDisagreeOnTheVersion) {
  const ImportedCopy copy("gptq_3bit");
  copy.folder.Write("quantize_config.json", R"({"checkpoint_format": "gptq_v2"})");
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "\"gptq_v2\", but \"gptq\" in config.json"));
}

TEST(Gptq, SymmetricZeroPointsShowTheirVersionAndTakeNoMemory) {
  ImportedCopy copy("gptq_4bit");
  copy.settings()["format"] = copy.settings()["checkpoint_format"] = "gptq_v2";
  ExpectWeightsOf("gptq_4bit", copy.Save());
  EXPECT_THAT(Notes(copy.Save()), ElementsAre(HasSubstr("labelled v2")));

  copy.settings()["format"] = copy.settings()["checkpoint_format"] = "gptq";
  for (auto& [name, tensor] : copy.tensors) {
    if (name.ends_with("qzeros")) std::ranges::fill(tensor.data, '\x88');
  }
  ExpectWeightsOf("gptq_4bit", copy.Save());
  EXPECT_THAT(Notes(copy.Save()), ElementsAre(HasSubstr("labelled v1")));
  const checkpoint::Checkpoint checkpoint = checkpoint::OpenCheckpoint(copy.Save()).value();
  EXPECT_EQ(FormatName(checkpoint.weights.at(kDown).format), "int4g32");
}

TEST(Gptq, AsymmetricZeroPointsShowTheirVersion) {
  for (const std::string fixture : {"gptq_2bit_v2", "gptq_3bit", "gptq_act_order", "gptq_experts",
                                    "gptq_16bit_words", "gptq_dynamic"}) {
    SCOPED_TRACE(fixture);
    EXPECT_THAT(Notes(FolderOf(fixture)), IsEmpty());
    const bool is_v2 = fixture.ends_with("v2");
    ImportedCopy copy(fixture);
    copy.settings()["format"] = copy.settings()["checkpoint_format"] = is_v2 ? "gptq" : "gptq_v2";
    ExpectWeightsOf(fixture, copy.Save());
    EXPECT_THAT(Notes(copy.Save()), ElementsAre(HasSubstr(is_v2 ? "to be v2" : "to be v1")));
  }

  const ImportedCopy copy("autogptq");
  Json settings = ReadJsonObject(FolderOf("autogptq") / "quantize_config.json").value();
  settings["checkpoint_format"] = "gptq_v2";
  copy.folder.Write("quantize_config.json", settings.dump());
  ExpectWeightsOf("autogptq", copy.Save());
}

TEST(Gptq, RefusesZeroPointsThatFitNeitherVersion) {
  // Pairs that average 7, half way between the versions; 5.5, as if 1 were taken twice; and 15.
  for (const char pair : {'\x68', '\x56', '\xFF'}) {
    ImportedCopy copy("gptq_act_order");
    for (auto& [name, tensor] : copy.tensors) {
      if (name.ends_with("qzeros")) std::ranges::fill(tensor.data, pair);
    }
    EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "the GPTQ zero points"));
  }
}

// GPTQModel and AutoGPTQ write the zero points 5, 0, 7, 3, 9, 8, 8, 8 differently.
TEST(Gptq, ReadsAZeroPointOfZeroAsItsWriterMeantIt) {
  ImportedCopy copy("gptq_act_order");
  const auto first_zeros = [&](uint32_t word) {
    copy.Set("qzeros", 0, word);
    const checkpoint::Checkpoint checkpoint = checkpoint::OpenCheckpoint(copy.Save()).value();
    ThreadPool pool(1);
    const QuantMatrix matrix = checkpoint.weights.at(kDown).import(pool).value();
    std::vector<int> zeros(8);
    for (int row = 0; row < 8; ++row) zeros[row] = matrix.shifts<uint8_t>(row)[0];
    return zeros;
  };
  EXPECT_THAT(first_zeros(0x777825F4), ElementsAre(5, 0, 7, 3, 9, 8, 8, 8));
  copy.settings().erase("meta");
  EXPECT_THAT(first_zeros(0xFFFFFFF4), ElementsAre(5, 0, 0, 0, 0, 0, 0, 0));
  EXPECT_THAT(Notes(copy.Save()), ElementsAre(HasSubstr("AutoGPTQ cannot store")));
}

TEST(Gptq, ChecksTheGroupOfEachInput) {
  ImportedCopy copy("gptq_4bit");
  for (const int32_t group : {-1, 5}) {
    copy.Set("g_idx", 7, group);
    EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "expected 0 to 4"));
  }
  copy.Set("g_idx", 7, 1);
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "more than 32 inputs in group 1"));
  copy.Erase("g_idx");
  ExpectWeightsOf("gptq_4bit", copy.Save());
}

TEST(Gptq, RefusesActivationOrderWithoutItsIndices) {
  ImportedCopy copy("gptq_act_order");
  copy.Erase("g_idx");
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "g_idx is missing"));
}

TEST(Gptq, NeedsIndicesOnlyForOverridesThatChangeALayout) {
  ImportedCopy copy("qwen3_5_gptq");
  std::erase_if(copy.tensors, [](const auto& tensor) { return tensor.first.ends_with("g_idx"); });
  ExpectWeightsOf("qwen3_5_gptq", copy.Save());
  copy.settings()["dynamic"][".*up_proj"] = {{"bits", 8}};
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "g_idx is missing"));
}

TEST(Gptq, IgnoresOnlyABiasOfZeros) {
  ImportedCopy copy("autogptq");
  copy.Set("bias", 63, FloatToF16(1));
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "down_proj.bias is no part"));
}

TEST(CompressedTensors, ReadsUnpackedZeroPointsAndUnsetIndices) {
  ImportedCopy copy("ct_int4");
  copy.Down("weight_g_idx") = {"I32", {160}, std::string(640, '\xFF')};
  copy.Down("weight_zero_point") = {"I8", {64, 5}, std::string(320, 0)};
  ExpectWeightsOf("ct_int4", copy.Save());
  copy.Set("weight_zero_point", 3, int8_t{8});
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "holds 8: expected -8 to 7"));
}

TEST(CompressedTensors, RefusesTargetsThatAreMalformedSlowOrAbsent) {
  ImportedCopy copy("ct_odd_widths");
  Json& targets = copy.settings()["config_groups"]["group_0"]["targets"];
  targets = {"re:(unclosed"};
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "not a regular expression"));
  targets = {"re:(.*)*(.*)*\\d{9}"};
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "takes too long"));
  for (Json& group : copy.settings()["config_groups"]) group["targets"] = {"Conv2d"};
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "the target of none"));
}

TEST(CompressedTensors, PassesOverRotationsThatAreInTheWeights) {
  ImportedCopy copy("laguna_int4");
  Json& uses = copy.settings()["transform_config"]["config_groups"]["R1"]["apply"];
  uses = Json::parse(R"([{"location": "weight_output"}, {"location": "weight_input"}])");
  ExpectWeightsOf("laguna_int4", copy.Save());
  uses = {"weight_input"};
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "\"apply\" must be a list of objects"));
}

TEST(CompressedTensors, RefusesZeroPointsOfAStack) {
  ImportedCopy copy("granite_fp8");
  copy.tensors["model.layers.0.block_sparse_moe.input_linear.weight_zero_point"] = {
      "F8_E4M3", {3, 32, 1}, std::string(96, 1)};
  EXPECT_THAT(copy.LoadStatus(), IsError(kUnsupported, "zero points of stacked experts"));
}

TEST(Importers, ReadSettingsInTheTextConfigLast) {
  EXPECT_THAT(InspectModel(FolderOf("kimi_k25_int4"), {.random = true}),
              IsError(kInvalid, "--quantize"));
  ImportedCopy copy("gemma4_nvfp4");
  copy.config["text_config"]["quantization_config"] = {{"quant_method", "aqlm"}};
  ExpectWeightsOf("gemma4_nvfp4", copy.Save());
  copy.config.erase("quantization_config");
  EXPECT_THAT(copy.LoadStatus(), IsError(kUnsupported, "\"aqlm\""));
  copy.folder.Write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  ExpectWeightsOf("gemma4_nvfp4", copy.Save());
}

TEST(Fp8, ReadsAStackWithAScaleForEachExpertOrEachOfItsMatrices) {
  ImportedCopy copy("mistral4_fp8");
  const std::string stack = "language_model.model.layers.0.mlp.experts.gate_up_proj";
  ImportedCopy::Tensor& scales = copy.tensors.at(stack + "_scale_inv");
  scales.shape = {4};
  ExpectWeightsOf("mistral4_fp8", copy.Save());

  const std::vector<float> values = {1, 2, 3, 4, 5, 6, 7, 8};
  scales = {"F32", {4, 2, 1}, {reinterpret_cast<const char*>(values.data()), 8 * sizeof(float)}};
  const checkpoint::Checkpoint checkpoint = checkpoint::OpenCheckpoint(copy.Save()).value();
  ThreadPool pool(1);
  const QuantMatrix matrix = checkpoint.weights.at(stack + ".weight").import(pool).value();
  for (int64_t row = 0; row < matrix.rows(); ++row)
    EXPECT_EQ(matrix.row_factor(row), values[row * 8 / matrix.rows()]) << row;
}

TEST(Mxfp4, RefusesAScaleThatIsNoNumber) {
  ImportedCopy copy("gpt_oss_mxfp4");
  copy.tensors.at("model.layers.1.mlp.experts.down_proj_scales").data.back() = '\xFF';
  EXPECT_THAT(copy.LoadStatus(), IsError(kInvalid, "layers.1.mlp.experts.down_proj"));
}

TEST(Bitsandbytes, RefusesAnotherTable) {
  ImportedCopy copy("bnb_nf4_nested");
  copy.Set("weight.quant_map", 3, 0.5F);
  EXPECT_THAT(copy.LoadStatus(), IsError(kUnsupported, "gives code 3 the value 0.5"));
}

TEST(ImportedModelTest, SaysWhenItsSettingsAreLost) {
  for (const char* fixture : {"awq", "ct_int4"}) {
    ModelCopy copy(FolderOf(fixture));
    copy.config.erase("quantization_config");
    EXPECT_THAT(InspectModel(copy.Save(), {}), IsError(kInvalid, "no \"quantization_config\""));
  }
}

// A module that has only scales would be refused, if it were looked at.
TEST(ImportedModelTest, PassesOverPartsThatAreNotLoadedWhateverTheirFormat) {
  const std::pair<const char*, const char*> cases[] = {
      {"qwen3_5_gptq", "model.visual.blocks.0.mlp.linear_fc2.qweight"},
      {"qwen3_next_fp8", "mtp.layers.0.self_attn.q_proj.weight_scale_inv"},
      {"deepseek_v3_fp8", "model.layers.2.eh_proj.weight_scale_inv"},
      {"kimi_k25_int4", "vision_tower.encoder.blocks.0.wo.weight_scale"},
      {"gemma4_int4", "model.layers.3.self_attn.k_proj.weight_scale"},
      {"nemotron_h_nvfp4", "mtp.layers.1.mixer.experts.0.up_proj.weight_scale"}};
  for (const auto& [fixture, name] : cases) {
    ImportedCopy copy(fixture);
    copy.tensors[name] = {"F32", {1}, "1234"};
    EXPECT_THAT(checkpoint::OpenCheckpoint(copy.Save()), IsError(kInvalid, "the module")) << name;
    EXPECT_OK(InspectModel(copy.Save(), {})) << name;
  }
}

TEST(ImportedModelTest, KeepsStacksAndTheValueExpansionPacked) {
  const auto format = [](const char* fixture, std::string_view ending) {
    const ModelSummary summary = InspectModel(FolderOf(fixture), {}).value();
    for (const TensorSummary& tensor : summary.tensors) {
      if (tensor.name.ends_with(ending)) return tensor.format;
    }
    return std::string();
  };
  EXPECT_THAT(format("gpt_oss_mxfp4", "gate_up_proj.weight"), testing::StartsWith("fp4g32"));
  EXPECT_THAT(format("qwen3_vl_moe_fp8", "gate_up_proj.weight"), testing::StartsWith("fp8g32"));
  EXPECT_THAT(format("deepseek_v3_fp8", "v_b_proj.weight"), testing::StartsWith("fp8"));
  EXPECT_EQ(format("deepseek_v3_fp8", "k_b_proj.weight"), "f32");
}

// Latent attention takes no input map. Halving the inputs and doubling the weights is exact.
TEST(ImportedModelTest, DecodesAnExpansionThatScalesItsInputs) {
  ImportedCopy copy("glm4_moe_lite_nvfp4");
  const std::string module = "model.layers.0.self_attn.kv_b_proj.";
  const std::vector<float> halves(32, 0.5F);
  copy.tensors[module + "pre_quant_scale"] = {
      "F32", {32}, {reinterpret_cast<const char*>(halves.data()), 32 * sizeof(float)}};
  std::string& stored = copy.tensors.at(module + "weight_scale_2").data;
  const float factor = 2 * checkpoint::ElementAt<float>(std::as_bytes(std::span(stored)), 0);
  std::memcpy(stored.data(), &factor, sizeof(factor));
  const Expected expected = ExpectedOf(Quantized("glm4_moe_lite_nvfp4"));
  EXPECT_THAT(
      Score(*Load(copy.Save(), "reference", {.kv_type = KvType::kF32}), expected.tokens, 42),
      Pointwise(FloatNear(1e-4), expected.logprobs));
}

TEST(ImportedModelTest, IsNeverRoundedAgain) {
  for (const char* format : {"int8", "bf16", "f16"}) {
    EXPECT_THAT(InspectModel(FolderOf("awq"), {*ParseFormat(format)}),
                IsError(kInvalid, "already quantized"));
  }
  EXPECT_OK(InspectModel(FolderOf("awq"), {*ParseFormat("f32")}));
}

TEST(ImportedModelTest, RandomWeightsNeedAFormat) {
  EXPECT_THAT(InspectModel(FolderOf("awq"), {.random = true}), IsError(kInvalid, "--quantize"));
  EXPECT_OK(InspectModel(FolderOf("awq"), {.quantize = *ParseFormat("int4"), .random = true}));
}

TEST(ImportedModelTest, AnAdapterIsNotPassedOver) {
  const ImportedCopy copy("awq");
  copy.folder.Write("adapter_config.json", "{}");
  EXPECT_THAT(copy.LoadStatus(), IsError(kUnsupported, "adapter_config.json"));
}

TEST(ImportedModelTest, ExpertsOfUnlikeTypesAreRefusedBeforeAnyIsRead) {
  for (const std::string module : {"gate_proj", "up_proj", "down_proj"}) {
    ImportedCopy copy("gptq_experts");
    const std::string name = "model.layers.0.mlp.experts.1." + module;
    const std::vector<int64_t> shape =
        checkpoint::OpenCheckpoint(copy.Save()).value().weights.at(name + ".weight").shape;
    std::erase_if(copy.tensors, [&](const auto& tensor) { return tensor.first.starts_with(name); });
    copy.tensors[name + ".weight"] = {"F16", shape, std::string(2 * shape[0] * shape[1], '\0')};
    EXPECT_THAT(InspectModel(copy.Save(), {}), IsError(kUnsupported, name + ".weight is f16"));
  }
}

}  // namespace
}  // namespace bitsift::model
