// Checkpoints as people have them, damaged ones, and the memory plan.

#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "kernels/devices.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

using absl::StatusCode;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kUp = "model.layers.1.mlp.up_proj.weight";

std::string AsWindowsSavesIt(const Json& json) {
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : json.dump(2)) text += letter == '\n' ? "\r\n" : std::string{letter};
  return text;
}

// A fixture to alter and then load.
class Copy : public ModelCopy {
 public:
  explicit Copy(const std::string& family) : ModelCopy(ModelFixture(family)), family_(family) {}

  absl::Status LoadStatus(const ModelOptions& options = {}) const {
    return TryLoad(Save(), "cpu", options).status();
  }

  std::vector<float> Scores(ModelOptions options = {}) const {
    options.kv_type = KvType::kF32;
    return Score(*Load(Save(), "cpu", options), ExpectedOf(family_).tokens, 149);
  }

  void ExpectOriginalScores() const {
    EXPECT_THAT(Scores(), Pointwise(FloatNear(1e-4), ExpectedOf(family_).logprobs));
  }

  void Rename(std::string_view from, std::string_view to) {
    for (const auto& [name, tensor] : std::exchange(tensors, {})) {
      tensors[name.starts_with(from) ? std::string(to) + name.substr(from.size()) : name] = tensor;
    }
  }

 private:
  std::string family_;
};

TEST(Loading, FollowsTransformersThroughOtherSettings) {
  const Json variants = ReadJsonObject(FixturePath("model_variants.json")).value().at("variants");
  ASSERT_FALSE(variants.empty());
  for (const Json& variant : variants) {
    Copy copy(variant.at("family"));
    copy.config.update(variant.at("changes"));
    for (const Json& key : variant.at("removed")) copy.config.erase(key.get<std::string>());
    EXPECT_THAT(copy.Scores({.context = variant.at("context")}),
                Pointwise(FloatNear(1e-4), variant.at("logprobs").get<std::vector<float>>()))
        << variant.at("family") << " " << variant.at("name");
  }
}

TEST(Loading, LongRopeHasAShortContextOnlyIfASequenceCanOutgrowIt) {
  Copy copy("phi3");
  const auto short_context = [&](int context) {
    return Load(copy.Save(), "cpu", {.context = context})->limits().short_context;
  };
  EXPECT_EQ(short_context(0), 64);
  EXPECT_EQ(short_context(65), 64);
  EXPECT_EQ(short_context(64), 0);
  Json& rope = copy.config["rope_parameters"];
  rope["long_factor"] = rope["short_factor"];
  EXPECT_EQ(short_context(0), 0);
}

TEST(Loading, YarnStretchesTheContextAndTakesAnExtraFactor) {
  Copy copy("qwen2");
  copy.config["rope_scaling"] = {{"type", "yarn"}, {"factor", 4}, {"attn_factor", 0.5}};
  EXPECT_EQ(Load(copy.Save(), "cpu")->limits().context, 2048);
  const std::vector<float> halved = copy.Scores();
  copy.config["rope_scaling"] = {
      {"type", "yarn"}, {"factor", 4}, {"attention_factor", 0.5 + 0.05 * std::log(4.0)}};
  EXPECT_THAT(copy.Scores(), Pointwise(FloatNear(1e-4), halved));
}

TEST(Loading, ReadsTheTextOfAMultimodalModelUnderEachPrefix) {
  Copy copy("gemma3");
  copy.tensors["language_model.lm_head.weight"] =
      copy.tensors.at("language_model.model.embed_tokens.weight");
  copy.ExpectOriginalScores();
  copy.tensors.erase("language_model.lm_head.weight");
  copy.Rename("language_model.model.", "language_model.");
  copy.ExpectOriginalScores();
  copy.Rename("", "model.");
  copy.ExpectOriginalScores();
}

TEST(Loading, ReadsNeoXWithItsBuffersAndEitherNameOfItsHead) {
  Copy copy("gpt_neox");
  for (const char* buffer : {"bias", "masked_bias", "rotary_emb.inv_freq"}) {
    copy.tensors[std::string("gpt_neox.layers.0.attention.") + buffer] = {"U8", {2}, "10"};
  }
  copy.Rename("embed_out", "lm_head");
  copy.ExpectOriginalScores();
}

// Each layer lies in all three shards, each file is a link, and Windows saved the JSON.
TEST(Loading, ReadsASnapshotOfLinksWithLayersSplitOverShards) {
  const Copy copy("gemma2");
  const TempFolder cache;
  const std::filesystem::path snapshot = cache.path() / "snapshots" / "main";
  std::filesystem::create_directories(snapshot);
  int blobs = 0;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(copy.Save(3))) {
    const std::string blob = "blobs/" + std::to_string(++blobs);
    cache.Write(blob, file.extension() == ".json" ? AsWindowsSavesIt(ReadJsonObject(file).value())
                                                  : ReadFile(file).value());
    std::filesystem::create_symlink("../../" + blob, snapshot / file.filename());
  }
  ASSERT_EQ(blobs, 5);
  EXPECT_EQ(
      Score(*Load(snapshot, "cpu", {.kv_type = KvType::kF32}), ExpectedOf("gemma2").tokens, 149),
      Copy("gemma2").Scores());
}

// The padding is NaN, so any use of it would show.
TEST(Loading, APaddedVocabularyGivesWhatTheCleanOneDoes) {
  for (const char* family : {"llama", "qwen3"}) {
    const Copy clean(family);
    Copy padded(family);
    padded.config["vocab_size"] = 384;
    for (auto& [name, tensor] : padded.tensors) {
      if (name != kEmbedding && name != kHead) continue;
      tensor.data.resize(tensor.data.size() / tensor.shape[0] * 384, '\xFF');
      tensor.shape[0] = 384;
    }
    for (const char* format : {"bf16", "int4"}) {
      const ModelOptions options{.weights = {.quantize = *ParseFormat(format), .vocabulary = 331}};
      EXPECT_EQ(padded.Scores(options), clean.Scores(options)) << family << " " << format;
      EXPECT_EQ(Load(padded.Save(), "cpu", options)->limits().vocabulary, 331);
    }
    EXPECT_EQ(clean.Scores({.weights = {.vocabulary = 400}}), clean.Scores());
  }
}

TEST(Loading, ReadsRopeSettingsUnderTheirOldKeys) {
  Copy copy("llama");
  Json scaling = copy.config["rope_parameters"];
  copy.config.erase("rope_parameters");
  copy.config["rope_theta"] = scaling["rope_theta"].get<int>();
  scaling["type"] = scaling["rope_type"];
  scaling.erase("rope_theta");
  scaling.erase("rope_type");
  copy.config["rope_scaling"] = scaling;
  copy.config.erase("head_dim");
  copy.ExpectOriginalScores();
}

TEST(Loading, RopeSettingsUnderTheOldKeyAddToThoseUnderTheNew) {
  Copy copy("llama");
  Json scaling = copy.config["rope_parameters"];
  copy.config["rope_scaling"] = Json::object();
  copy.ExpectOriginalScores();
  copy.config["rope_parameters"] = {{"rope_type", "default"},
                                    {"rope_theta", scaling["rope_theta"]}};
  scaling.merge_patch({{"rope_theta", nullptr}, {"rope_type", nullptr}, {"type", "llama3"}});
  copy.config["rope_scaling"] = scaling;
  copy.ExpectOriginalScores();
}

TEST(Loading, NamesAConfigInUtf16) {
  const TempFolder folder;
  folder.Write("config.json", std::string_view("\xFF\xFE{\0}\0", 6));
  EXPECT_THAT(CheckModelConfig(folder.path()), IsError(StatusCode::kInvalidArgument, "UTF-16"));
}

TEST(Loading, ReadsABareModelWithItsMasks) {
  Copy copy("gpt2");
  copy.Rename("transformer.", "");
  copy.tensors["h.0.attn.bias"] = {"BOOL", {1, 1, 2, 2}, "1011"};
  copy.tensors["h.0.attn.masked_bias"] = {"F32", {}, "1234"};
  copy.ExpectOriginalScores();
}

TEST(Loading, ATiedMatrixIsLoadedOnceUnderEitherNameOrBoth) {
  Copy copy("qwen3");
  const int64_t bytes = Load(copy.Save(), "cpu")->info().weight_bytes;
  copy.tensors[kHead] = copy.tensors[kEmbedding];
  copy.ExpectOriginalScores();
  EXPECT_EQ(Load(copy.Save(), "cpu")->info().weight_bytes, bytes);
  copy.tensors.erase(kEmbedding);
  copy.ExpectOriginalScores();
}

TEST(Loading, AStoredHeadThatDiffersIsUsedAlthoughTied) {
  Copy copy("llama");
  copy.config["tie_word_embeddings"] = true;
  copy.ExpectOriginalScores();
}

TEST(Loading, NamesAMissingTensor) {
  for (const char* name : {kHead, kUp}) {
    Copy copy("llama");
    copy.tensors.erase(name);
    EXPECT_THAT(copy.LoadStatus(),
                IsError(StatusCode::kInvalidArgument, std::string(name) + " is missing"));
  }
}

TEST(Loading, NamesAnUnknownTensor) {
  Copy copy("llama");
  copy.config["num_hidden_layers"] = 1;
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kInvalidArgument,
                                         "model.layers.1.input_layernorm.weight is no part of"));
}

TEST(Loading, NamesAMisshapenTensor) {
  Copy copy("qwen2");
  copy.tensors[kUp].shape = {48, 88};
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kInvalidArgument,
                                         "[48, 88], but config.json calls for [88, 48]"));
}

TEST(Loading, NamesATypeThatItCannotRead) {
  Copy copy("qwen2");
  copy.tensors[kUp].dtype = "I16";
  EXPECT_THAT(copy.LoadStatus(), IsError(StatusCode::kUnimplemented, "has the type I16"));
}

TEST(Loading, NamesATensorThatHoldsANan) {
  for (const std::string name : {kUp, "model.norm.weight"}) {
    Copy copy("qwen2");
    copy.tensors[name].data.replace(10, 2, "\xFF\x7F");
    const auto error = IsError(StatusCode::kInvalidArgument, name + ": a weight is NaN");
    EXPECT_THAT(copy.LoadStatus(), error);
    EXPECT_THAT(copy.LoadStatus({.weights = {*ParseFormat("int4")}}), error);
  }
}

TEST(Loading, RefusesSettingsByName) {
  const struct {
    const char* patch;
    StatusCode code;
    const char* message;
  } cases[] = {
      {R"({"model_type": "mamba"})", StatusCode::kUnimplemented, "architecture \"mamba\""},
      {R"({"hidden_act": "relu"})", StatusCode::kUnimplemented, "activation \"relu\""},
      {R"({"rope_scaling": {"type": "dynamic"}})", StatusCode::kUnimplemented, "\"dynamic\""},
      {R"({"partial_rotary_factor": 0.5})", StatusCode::kUnimplemented, "partial_rotary_factor"},
      {R"({"use_sliding_window": true})", StatusCode::kUnimplemented, "use_sliding_window"},
      {R"({"layer_types": ["full_attention", "sliding_attention"]})", StatusCode::kUnimplemented,
       "layer_types"},
      {R"({"quantization_config": {"quant_method": "aqlm"}})", StatusCode::kUnimplemented, "aqlm"},
      {R"({"dual_chunk_attention_config": {}})", StatusCode::kUnimplemented, "dual_chunk"},
      {R"({"rope_interleaved": true})", StatusCode::kUnimplemented, "rope_interleaved"},
      {R"({"use_bidirectional_attention": true})", StatusCode::kUnimplemented, "bidirectional"},
      {R"({"is_causal": false})", StatusCode::kUnimplemented, "is_causal"},
      {R"({"head_dim": 12})", StatusCode::kUnimplemented, "multiple of 8"},
      {R"({"hidden_size": null})", StatusCode::kInvalidArgument, "\"hidden_size\" is missing"},
      {R"({"hidden_size": "48"})", StatusCode::kInvalidArgument, "\"hidden_size\" must be"},
      {R"({"num_attention_heads": 0})", StatusCode::kInvalidArgument, "from 1 to 1024, but is 0"},
      {R"({"num_key_value_heads": 2})", StatusCode::kInvalidArgument, "cannot share 2"},
      {R"({"vocab_size": 4294967627})", StatusCode::kInvalidArgument, "\"vocab_size\" must be"},
      {R"({"rms_norm_eps": -1})", StatusCode::kInvalidArgument, "\"rms_norm_eps\" must be"},
      {R"({"rope_parameters": {"factor": 0}})", StatusCode::kInvalidArgument, "\"factor\" must"},
      {R"({"rope_parameters": {"rope_type": null}})", StatusCode::kInvalidArgument,
       "no \"rope_type\""},
      {R"({"rope_scaling": {"type": "linear", "factor": 1e-37}})", StatusCode::kInvalidArgument,
       "an angle that is not finite"},
      {R"({"rope_parameters": 3})", StatusCode::kInvalidArgument, "must be an object"},
  };
  for (const auto& [patch, code, message] : cases) {
    Copy copy("llama");
    copy.config.merge_patch(Json::parse(patch));
    EXPECT_THAT(CheckModelConfig(copy.Save()), IsError(code, message)) << patch;
  }
}

TEST(Loading, RefusesWhatAFamilyCannotRun) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"mistral", R"({"sliding_window": -1})", "\"sliding_window\" must be from 0"},
      {"mistral", R"({"layer_types": ["full_attention"]})", "describes 1 layers, but there are 2"},
      {"mistral", R"({"layer_types": ["chunked_attention", 3]})", "type \"chunked_attention\""},
      {"mistral", R"({"rope_scaling": {"mrope_section": [4]}})", "setting \"mrope_section\""},
      {"mistral", R"({"per_layer_config": {"1": {"head_dim": 8}}})", "\"per_layer_config\" is not"},
      {"qwen2", R"({"layer_types": ["sliding_attention", "full_attention"]})",
       "\"use_sliding_window\" turns it off"},
      {"gemma2", R"({"use_bidirectional_attention": true})", "\"use_bidirectional_attention\" is"},
      {"gemma2", R"({"query_pre_attn_scalar": 0})", "\"query_pre_attn_scalar\" must be"},
      {"gemma2", R"({"final_logit_softcapping": -3})", "\"final_logit_softcapping\" must be"},
      {"gemma3_text", R"({"attn_logit_softcapping": 50})", "\"attn_logit_softcapping\" is not"},
      {"gemma3_text", R"({"rope_parameters": {"factor": 2}})", "by type of layer"},
      {"gemma3", R"({"text_config": null})", "\"text_config\" must be an object"},
      {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", "list of 6 positive numbers"},
      {"phi3", R"({"rope_parameters": {"long_mscale": 1.2}})", "setting \"long_mscale\""},
      {"gpt_neo", R"({"attention_types": [[["local"], 99999999999]]})", "over 1024 layers"},
      {"gpt_neo", R"({"attention_types": [[[], 99999999999]]})", "list of [[types], repeats]"},
      {"gpt_neox", R"({"rope_parameters": {"partial_rotary_factor": 2}})", "from 2 to all 24"},
      {"qwen3_moe", R"({"mlp_only_layers": "1"})", "must be a list"},
      {"olmoe", R"({"clip_qkv": 8})", "\"clip_qkv\" is not supported"},
      {"mixtral", R"({"num_experts_per_tok": 5})", "from 1 to 4, but is 5"},
      {"mixtral", R"({"num_local_experts": 5})", "[4, 48], but config.json calls for [5, 48]"},
      {"granitemoe", R"({"intermediate_size": 12})",
       "[5, 48, 48], but config.json calls for [5, 24, 48]"},
      {"granitemoe", R"({"logits_scaling": 0})", "\"logits_scaling\" must be a positive"},
  };
  for (const auto& [family, patch, message] : cases) {
    Copy copy(family);
    copy.config.merge_patch(Json::parse(patch));
    EXPECT_THAT(std::string(copy.LoadStatus().message()), testing::HasSubstr(message));
  }
}

TEST(Loading, StochasticRoundingFollowsItsSeed) {
  const auto scores = [](uint64_t seed) {
    const ModelOptions options{
        .weights = {.quantize = *ParseFormat("int6"), .rounding_seed = seed}};
    return Score(*Load(ModelFixture("granitemoe"), "cpu", options), ExpectedOf("granitemoe").tokens,
                 149);
  };
  EXPECT_EQ(scores(1), scores(1));
  EXPECT_NE(scores(1), scores(2));
  EXPECT_THAT(Copy("llama").LoadStatus({.weights = {.rounding_seed = 1}}),
              IsError(StatusCode::kInvalidArgument, "a format to quantize"));
}

TEST(Loading, RandomWeightsNeedOnlyAConfig) {
  for (const char* family : kFixtureFamilies) {
    const TempFolder folder;
    folder.Write("config.json", ReadFile(ModelFixture(family) / "config.json").value());
    const auto model = Load(folder.path(), "cpu", {{*ParseFormat("int4"), {}, true}});
    EXPECT_EQ(model->info().format, "int4g32");
    EXPECT_THAT(Score(*model, ExpectedOf(family).tokens, 50),
                testing::Each(testing::AllOf(testing::Gt(-30), testing::Lt(0))));
  }
}

TEST(Inspecting, TheEmbeddingAndHeadStayAtEightBitsByDefault) {
  const auto formats = [](const WeightOptions& options) {
    std::map<std::string, std::string> by_name;
    int64_t bytes = 0;
    const ModelSummary summary = InspectModel(ModelFixture("llama"), options).value();
    for (const TensorSummary& tensor : summary.tensors) {
      by_name[tensor.name] = tensor.format;
      bytes += tensor.bytes;
    }
    EXPECT_EQ(Load(ModelFixture("llama"), "cpu", {options})->info().weight_bytes, bytes);
    return by_name[kEmbedding] + " " + by_name[kUp] + " " + by_name[kHead];
  };
  EXPECT_EQ(formats({}), "bf16 bf16 bf16");
  EXPECT_EQ(formats({*ParseFormat("f32")}), "f32 f32 f32");
  EXPECT_EQ(formats({*ParseFormat("int4")}), "int4+4g32 int4g32 int4+4g32");
  EXPECT_EQ(formats({*ParseFormat("fp8"), *ParseFormat("f16")}), "f16 fp8g128 f16");
}

TEST(MemoryPlan, CountsTheScalesThatBackEndsRepeat) {
  const auto bytes = [](const char* format) {
    return Load(ModelFixture("llama"), "cpu", {{*ParseFormat(format)}})->info().weight_bytes;
  };
  EXPECT_EQ(bytes("int4g48"), bytes("int4g16"));
  EXPECT_LT(bytes("int4g32"), bytes("int4g16"));
}

TEST(MemoryPlan, TheContextShrinksToTheCacheUnlessItWasAskedFor) {
  const std::filesystem::path folder = ModelFixture("qwen3");
  const auto whole = Load(folder, "cpu", {.max_batch = 3});
  EXPECT_EQ(whole->limits().context, 512);
  EXPECT_EQ(whole->limits().pages, 3 * 512 / kPageTokens);

  const int64_t five_pages = 5 * whole->info().kv_cache_bytes / whole->limits().pages;
  EXPECT_EQ(Load(folder, "cpu", {.kv_cache_bytes = five_pages})->limits().context, 80);
  EXPECT_THAT(TryLoad(folder, "cpu", {.context = 81, .kv_cache_bytes = five_pages}).status(),
              IsError(StatusCode::kResourceExhausted, "a context of 81 tokens needs"));
}

TEST(MemoryPlan, ScratchMemoryFollowsTheShortenedContext) {
  Copy copy("qwen3");
  copy.config["max_position_embeddings"] = 1 << 24;
  const auto shortened = Load(copy.Save(), "cpu", {.kv_cache_bytes = 1 << 20});
  const auto asked = Load(copy.Save(), "cpu", {.context = shortened->limits().context});
  EXPECT_EQ(shortened->info().scratch_bytes, asked->info().scratch_bytes);
}

TEST(MemoryPlan, RefusesWhatCannotFitBeforeLoadingIt) {
  Copy copy("llama");
  EXPECT_THAT(copy.LoadStatus({.kv_cache_bytes = int64_t{1} << 50}),
              IsError(StatusCode::kResourceExhausted, "with its KV cache"));
  copy.config.merge_patch(
      {{"hidden_size", 1 << 16}, {"intermediate_size", 1 << 16}, {"num_hidden_layers", 1000}});
  EXPECT_THAT(copy.LoadStatus({.weights = {.random = true}}),
              IsError(StatusCode::kResourceExhausted, "before any KV cache"));
}

TEST(MemoryPlan, ModelsShareOneBudget) {
  constexpr int64_t kBudget = 64 << 20;
  const auto load = [](MemorySharing sharing) {
    sharing.free_at_start = kBudget;
    return TryLoad(ModelFixture("qwen3"), "cpu", {.memory_fraction = 1, .sharing = sharing});
  };
  const auto bytes = [&](const MemorySharing& sharing) {
    return static_cast<double>(load(sharing).value()->info().device_bytes);
  };
  EXPECT_NEAR(bytes({}), kBudget, kBudget / 100.0);
  const ModelInfo of_two =
      load({.later_models = 1, .later_weight_bytes = 32 << 20}).value()->info();
  EXPECT_NEAR(of_two.kv_cache_bytes,
              (kBudget - (32 << 20) - of_two.weight_bytes - of_two.scratch_bytes) / 2.0,
              kBudget / 100.0);

  const int64_t first = bytes({.may_be_replaced = true});
  EXPECT_NEAR(first, kBudget / 2.0, kBudget / 100.0);
  EXPECT_THAT(load({.taken = kBudget}).status(),
              IsError(StatusCode::kResourceExhausted, "less 64 MiB for other models"));
  const double second = bytes({.taken = first, .replaced = first, .may_be_replaced = true});
  EXPECT_LE(first + second, kBudget);
  EXPECT_NEAR(second, first, kBudget / 100.0);
}

TEST(Loading, SurvivesAndRefusesFilesThatChangeUnderIt) {
  for (const bool cut_short : {true, false}) {
    const TempFolder folder;
    std::filesystem::copy(ModelFixture("qwen3"), folder.path());
    bool changed = false;
    const auto change = [&](std::string_view /*task*/, int64_t /*done*/, int64_t /*total*/) {
      if (std::exchange(changed, true)) return;
      for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
        if (cut_short) resize_file(file, 0);
        last_write_time(file, last_write_time(file) + std::chrono::seconds(1));
      }
    };
    EXPECT_THAT(TryLoad(folder.path(), "cpu", {.progress = change}).status(),
                IsError(StatusCode::kAborted, "changed"));
  }
}

TEST(Loading, ModelsCanShareABackEnd) {
  // The second needs more scratch memory than the first, and the third less.
  const std::vector<ModelOrder> orders = {
      {ModelFixture("gpt2"), {.max_batch = 2, .step_tokens = 40}},
      {ModelFixture("mixtral"), {.max_batch = 2, .step_tokens = 500}},
      {ModelFixture("gemma2"), {.max_batch = 2, .step_tokens = 33}}};
  const auto models = LoadModels(orders, OpenDevice("cpu", 2).value().backend).value();
  for (size_t i = 0; i < orders.size(); ++i) {
    const auto& [path, options] = orders[i];
    const std::vector<int32_t> text = ExpectedOf(path.filename()).tokens;
    EXPECT_EQ(Score(*models[i], text, options.step_tokens - 1), Score(*Load(path, "cpu"), text, 7))
        << path;
  }
}

TEST(Loading, CanBeAbandoned) {
  const std::atomic<bool> abandoned = true;
  EXPECT_THAT(Copy("llama").LoadStatus({.abandoned = &abandoned}),
              IsError(StatusCode::kCancelled, "abandoned"));
}

TEST(MemoryPlan, RefusesOptionsOutOfRange) {
  const Copy copy("gpt2");
  const auto invalid = [](const char* text) { return IsError(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(copy.LoadStatus({.context = 257}), invalid("own 256 tokens, but is 257"));
  EXPECT_THAT(copy.LoadStatus({.expert_cache_bytes = 1}), invalid("has no experts"));
  EXPECT_THAT(Copy("olmoe").LoadStatus({.expert_cache_bytes = 1}), invalid("only a GPU"));
  EXPECT_THAT(copy.LoadStatus({.max_batch = 0}), invalid("sequences, but has 0"));
  EXPECT_THAT(copy.LoadStatus({.step_tokens = -1}), invalid("tokens, but has -1"));
  EXPECT_THAT(copy.LoadStatus({.memory_fraction = std::nan("")}), invalid("but is nan"));
}

}  // namespace
}  // namespace bitsift::model
