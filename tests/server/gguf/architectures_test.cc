#include "server/checkpoint/gguf/architectures/architectures.h"

#include <set>
#include <string>
#include <vector>

#include "server/checkpoint/gguf/gguf.h"
#include "server/model/families/families.h"
#include "tests/server/gguf/edited.h"
#include "tests/server/gguf/fixtures.h"

namespace bitsift::checkpoint {
namespace {

std::string Numbers(const std::vector<uint32_t>& numbers) {
  std::vector<std::string> items;
  items.reserve(numbers.size());
  for (const uint32_t number : numbers) items.push_back(BytesOf(number));
  return List(GgufValueType::kU32, items);
}

auto HasScoresOf(const char* name) {
  return testing::Pointwise(testing::FloatNear(1e-4), GgufFixture(name).logprobs);
}

std::vector<float> ScoresOf(const std::filesystem::path& path, const char* name) {
  const auto model = model::Load(path, "reference", {.kv_type = KvType::kF32});
  return model::Score(*model, GgufFixture(name).tokens, 37);
}

class GgufFamilyTest : public testing::TestWithParam<const char*> {
 protected:
  const GgufFixture fixture{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Files, GgufFamilyTest, testing::ValuesIn(kGgufFamilyFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(GgufFamilyTest, ScoresAsTransformersDoesWithTheDecodedWeights) {
  EXPECT_THAT(ScoresOf(fixture.path, GetParam()), HasScoresOf(GetParam()));
}

TEST_P(GgufFamilyTest, PassesTheChecksThatComeBeforeADownload) {
  EXPECT_OK(CheckGgufSettings(Require(Gguf::Open(fixture.path)).metadata));
}

TEST(GgufArchitecturesTest, EachHasAFixture) {
  std::set<std::string_view> tested;
  const auto add = [&](const char* name) {
    const Gguf gguf = Require(Gguf::Open(GgufFixture(name).path));
    tested.insert(Require(FindGgufArchitecture(gguf.metadata))->name);
  };
  for (const char* name : kGgufFixtures) add(name);
  for (const char* name : kGgufFamilyFixtures) add(name);
  const absl::Status refusal = Edited("gpt2").Set("general.architecture", Text("none")).Load();
  const auto append = [](std::string* text, std::string_view name) { text->append(name); };
  EXPECT_THAT(std::string(refusal.message()),
              testing::EndsWith("expected one of " + absl::StrJoin(tested, ", ", append)));
}

TEST(GgufArchitecturesTest, SaysWhatAMissingOneNeedsBeforeADownload) {
  for (const auto& [name, needs] : {std::pair("llama4", "chunked attention"),
                                    {"deepseek32", "an indexer"},
                                    {"deepseek41", "a compressed KV cache"},
                                    {"glm-dsa", "an indexer"},
                                    {"glm5-next", "Kimi Delta Attention"},
                                    {"kimi-linear", "Kimi Delta Attention"},
                                    {"kimi-k3", "across layers"},
                                    {"minimax-m3", "an indexer"},
                                    {"qwen4exp", "n-gram embeddings"}}) {
    Edited file("gpt2");
    const Gguf gguf = Require(Gguf::Open(file.Set("general.architecture", Text(name)).path()));
    EXPECT_THAT(CheckGgufSettings(gguf.metadata), IsUnsupported(needs)) << name;
  }
}

TEST(GgufArchitecturesTest, NamesAKeyThatWouldChangeTheMathematics) {
  struct Case {
    const char* fixture;
    const char* key;
    std::string value;
  };
  const std::vector<Case> cases = {
      {"qwen35", "qwen35.ssm.norm_epsilon", Real(0.1F)},
      {"qwen35moe", "qwen35moe.expert_weights_scale", Real(2)},
      {"lfm2", "lfm2.attention.sliding_window", Number(8)},
      {"lfm2", "lfm2.attention.head_count_kv", Numbers({0, 1, 3})},
      {"lfm2moe", "lfm2moe.expert_gating_func", Number(1)},
      {"gemma4", "gemma4.attention.value_length_swa", Number(8)},
      {"granite", "granite.rope.scaling.finetuned", Number(0)},
      {"granite", "granite.expert_count", Number(4)},
      {"muse_glimmer", "muse-glimmer.rope.freq_base_swa", Real(7)},
      {"qwen3vl", "qwen3vl.attention.rope_pattern", Numbers({1, 0})},
      {"glm4moe", "glm4moe.expert_gating_func", Number(1)},
      {"laguna", "laguna.expert_weights_norm", Number(0)},
      {"deepseek2", "deepseek2.expert_gating_func", Number(4)},
      {"deepseek2", "deepseek2.attention.temperature_scale", Real(0.1F)},
      {"mistral4", "mistral4.attention.temperature_length", Number(5)},
      {"nemotron_h_moe", "nemotron_h_moe.expert_used_count", Numbers({1, 2, 3})},
  };
  for (const auto& [fixture, key, value] : cases) {
    EXPECT_THAT(Edited(fixture).Set(key, value).Load(), IsUnsupported(key));
  }
  EXPECT_THAT(Edited("deepseek2").Set("deepseek2.expert_gating_func", Number(1)).Load(),
              IsUnsupported("expert_group_used_count"));
}

TEST(GgufArchitecturesTest, NamesAKeyThatDoesNotFitTheOthers) {
  const auto with = [](const char* key, const std::string& value) {
    return Edited("qwen35").Set(key, value).Load();
  };
  EXPECT_THAT(with("qwen35.nextn_predict_layers", Number(4)), IsInvalid("from 0 to 3"));
  EXPECT_THAT(with("qwen35.attention.recurrent_layers", Numbers({1, 0})), IsInvalid("4 items"));
  EXPECT_THAT(with("qwen35.ssm.inner_size", Number(33)), IsInvalid("inner_size"));
  EXPECT_THAT(with("qwen35.full_attention_interval", Number(0)), IsInvalid("interval"));
}

TEST(GgufArchitecturesTest, RefusesTensorsThatStandForNoSettingOfTheOriginal) {
  const auto with_first_value = [](const char* fixture, const char* tensor, float value) {
    const Gguf gguf = Require(Gguf::Open(GgufFixture(fixture).path));
    const size_t at = gguf.tensors.at(tensor).data.data() - gguf.files[0].bytes().data();
    return Edited(fixture).Overwrite(at, BytesOf(value)).Load();
  };
  EXPECT_THAT(with_first_value("muse_glimmer", "blk.1.attn_q_norm.weight", 2),
              IsUnsupported("blk.1.attn_q_norm"));
  EXPECT_THAT(with_first_value("qwen35", "blk.0.ssm_a", 2), IsInvalid("A_log"));
}

// Each change leaves a text's scores as they are.
TEST(GgufArchitecturesTest, TakesTheKeysOfEarlierConverters) {
  Edited olmo("olmo2");
  olmo.Set("olmo2.rope.scaling.attn_factor", Real(1.2079442F));  // 1 + 0.1 ln 8
  olmo.Rename("olmo2.rope.freq_base_swa", "_lmo2.rope.freq_base_swa");
  EXPECT_THAT(ScoresOf(olmo.path(), "olmo2"), HasScoresOf("olmo2"));
  Edited laguna("laguna");
  laguna.Set("laguna.rope.scaling.yarn_attn_factor", Real(1));
  EXPECT_THAT(ScoresOf(laguna.path(), "laguna"), HasScoresOf("laguna"));
  Edited minimax("minimax_m2");
  minimax.Rename("minimax-m2.expert_gating_func", "_inimax-m2.expert_gating_func");
  EXPECT_THAT(ScoresOf(minimax.path(), "minimax_m2"), HasScoresOf("minimax_m2"));
}

TEST(GgufArchitecturesTest, FollowsAStoredScalingOfQueries) {
  Edited file("mistral4");
  file.Set("mistral4.attention.temperature_scale", Real(0.25F));
  const QueryScaling scaling = Require(model::ReadModelSpec(file.path())).ropes[0].query_scaling;
  EXPECT_EQ(scaling.strength, 0.25F);
  EXPECT_EQ(scaling.period, 64);
}

TEST(GgufArchitecturesTest, KeepsExpertsAndStacksOfHeadsPacked) {
  const auto weight = [](const char* fixture, const std::string& name) {
    return Require(OpenCheckpoint(GgufFixture(fixture).path)).weights.at("model.layers.1." + name);
  };
  EXPECT_EQ(weight("gpt_oss", "mlp.experts.4.up_proj.weight").type, "MXFP4");
  EXPECT_TRUE(IsQuantized(weight("gpt_oss", "mlp.experts.4.up_proj.weight").format.codec));
  EXPECT_TRUE(IsQuantized(weight("deepseek2", "self_attn.k_b_proj.weight").format.codec));
}

}  // namespace
}  // namespace bitsift::checkpoint
