// MTP heads against `transformers`, and what becomes of one that cannot be used.

#include "tests/server/model/drafts/guesses.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

constexpr Speculation kIfItCan = Speculation::kAuto;
constexpr Speculation kOrFail = Speculation::kMtp;

// The model must load without its head, unless the head is asked for by name.
void ExpectHeadRefused(const std::filesystem::path& path, const std::string& reason) {
  const auto model = Load(path, "cpu", {.speculation = kIfItCan});
  EXPECT_EQ(model->draft_runner(), nullptr);
  EXPECT_THAT(model->info().notes,
              testing::Contains(testing::AllOf(testing::StartsWith("the MTP head is not loaded"),
                                               testing::HasSubstr(reason))));
  const auto plain = Load(path, "cpu", {.speculation = Speculation::kNgram});
  EXPECT_EQ(model->info().weight_bytes, plain->info().weight_bytes);
  EXPECT_EQ(model->info().kv_cache_bytes, plain->info().kv_cache_bytes);
  EXPECT_THAT(TryLoad(path, "cpu", {.speculation = kOrFail}).status().ToString(),
              testing::HasSubstr(reason));
}

class MtpFamilyTest : public testing::TestWithParam<const char*> {
 protected:
  const std::filesystem::path path = MtpFixture(GetParam());
  const Expected expected = ExpectedGuessesOf(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Families, MtpFamilyTest, testing::ValuesIn(kMtpFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(MtpFamilyTest, FirstAndSecondGuessesAreThoseOfTransformers) {
  for (const char* device : {"reference", "cpu"}) {
    const auto model = Load(path, device, {.kv_type = KvType::kF32, .speculation = kIfItCan});
    EXPECT_THAT(ScoreGuesses(*model, expected.tokens, /*others=*/2),
                testing::Pointwise(testing::FloatNear(1e-4), expected.logprobs))
        << device;
  }
}

TEST_P(MtpFamilyTest, TheModelGivesTheBitsThatItDoesWithoutItsHead) {
  const auto plain = Load(path, "cpu", {.speculation = Speculation::kNgram});
  EXPECT_EQ(plain->draft_runner(), nullptr);
  EXPECT_EQ(ScoreDecoding(*Load(path, "cpu", {.speculation = kOrFail}), expected.tokens, 5),
            ScoreDecoding(*plain, expected.tokens, 5));
}

TEST(MtpHead, IsQuantizedLikeTheLayers) {
  for (const char* name : {"qwen3_5", "glm4_moe_lite"}) {
    Trial trial = GuessingTrial(name, "cpu", kCpuTolerance);
    trial.expected.logprobs.clear();
    trial.weights.quantize = *ParseFormat("int4");
    trial.kv_type = KvType::kInt8;
    EXPECT_TRUE(ScoresEveryToken(trial)) << name;
    EXPECT_THAT(Load(trial.model, "cpu", {.weights = trial.weights, .speculation = kOrFail})
                    ->info()
                    .drafter,
                testing::StartsWith("its MTP head (int4g32"));
  }
}

TEST(MtpHead, LoadsAnEmbeddingAndAnLmHeadOnlyIfTheyDiffer) {
  const auto head_bytes = [](const ModelCopy& copy) {
    return Load(copy.Save(), "cpu", {.speculation = kOrFail})->info().drafter_bytes;
  };
  ModelCopy copy(MtpFixture("deepseek_v3_fp8"));
  const int64_t with_copies = head_bytes(copy);
  int64_t own_bytes = 0;
  for (const std::string name : {"embed_tokens", "shared_head.head"}) {
    std::string& data = copy.tensors.at("model.layers.2." + name + ".weight").data;
    data[0] ^= 1;
    own_bytes += std::ssize(data);
    EXPECT_EQ(head_bytes(copy), with_copies + own_bytes);
  }
  copy.tensors.erase("model.layers.2.embed_tokens.weight");
  copy.tensors.erase("model.layers.2.shared_head.head.weight");
  EXPECT_EQ(head_bytes(copy), with_copies);
}

TEST(MtpHead, LeavesOutThePaddingOfItsOwnAndOfBorrowedRows) {
  for (const char* name : {"glm4_moe", "qwen3_5"}) {
    const auto model =
        Load(MtpFixture(name), "cpu", {.weights = {.vocabulary = 300}, .speculation = kOrFail});
    EXPECT_EQ(DrafterOf(*model).limits().vocabulary, 300);
  }
}

TEST(MtpHead, GivesWayUnlessItCostsNoContext) {
  const std::filesystem::path path = MtpFixture("glm4_moe_lite");
  ModelOptions options = {.max_batch = 1};
  options.kv_cache_bytes = Load(path, "cpu", options)->info().kv_cache_bytes;
  options.speculation = kIfItCan;
  const auto model = Load(path, "cpu", options);
  EXPECT_EQ(model->limits().context, 512);
  EXPECT_EQ(model->draft_runner(), nullptr);
  EXPECT_THAT(model->info().notes,
              testing::Contains(testing::HasSubstr("would shorten the context from 512 to")));

  options.speculation = kOrFail;
  options.context = Load(path, "cpu", options)->limits().context;
  EXPECT_LT(options.context, 512);
  options.speculation = kIfItCan;
  EXPECT_EQ(DrafterOf(*Load(path, "cpu", options)).limits().context, options.context);
}

TEST(MtpHead, ADamagedOneCostsOnlyANote) {
  const auto refused = [](const std::string& reason, const auto& damage) {
    ModelCopy copy(MtpFixture("qwen3_next"));
    damage(copy.tensors);
    ExpectHeadRefused(copy.Save(), reason);
  };
  refused("mtp.fc.weight is missing", [](auto& tensors) { tensors.erase("mtp.fc.weight"); });
  refused("calls for [48, 96]", [](auto& tensors) { tensors["mtp.fc.weight"].shape = {96, 48}; });
  refused("has the type I16", [](auto& tensors) { tensors["mtp.fc.weight"].dtype = "I16"; });
  refused("a weight is NaN",
          [](auto& tensors) { tensors["mtp.norm.weight"].data.replace(10, 2, "\xFF\x7F"); });
  refused("mtp.gate.weight is no part of",
          [](auto& tensors) { tensors["mtp.gate.weight"] = tensors["mtp.norm.weight"]; });
  // This file has only two of its head's tensors.
  ExpectHeadRefused(FixturePath("gguf/glm4moe/model.gguf"), "is missing");
}

TEST(MtpHead, AnotherFamilysIsNotSupported) {
  ModelCopy copy(ModelFixture("nemotron_h"));
  copy.tensors["mtp.layers.0.enorm.weight"] = {"F16", {1}, "00"};
  ExpectHeadRefused(copy.Save(), "nemotron_h model is not supported");
}

TEST(MtpHead, ItsAbsenceMattersOnlyIfItIsAskedFor) {
  for (const char* family : {"llama", "qwen3_5", "deepseek_v3"}) {
    const auto model = Load(ModelFixture(family), "cpu", {.speculation = kIfItCan});
    EXPECT_EQ(model->draft_runner(), nullptr);
    EXPECT_THAT(model->info().notes, testing::Not(testing::Contains(testing::HasSubstr("MTP"))));
    EXPECT_THAT(TryLoad(ModelFixture(family), "cpu", {.speculation = kOrFail}).status(),
                IsError(kInvalid, "MTP head: the checkpoint has none"));
  }
}

TEST(MtpHead, RandomWeightsHaveOneIfItIsAskedFor) {
  const auto model =
      Load(ModelFixture("qwen3_5"), "cpu", {.weights = {.random = true}, .speculation = kOrFail});
  EXPECT_THAT(ScoreGuesses(*model, ExpectedGuessesOf("qwen3_5").tokens),
              testing::Each(testing::AllOf(testing::Gt(-30), testing::Lt(0))));
}

TEST(MtpHead, ALoadCanBeAbandonedWithinIt) {
  std::atomic<bool> abandoned = false;
  const auto abandon = [&](std::string_view task, int64_t, int64_t) {
    abandoned = task == "Loading the MTP head";
  };
  EXPECT_THAT(TryLoad(MtpFixture("qwen3_5"), "cpu",
                      {.speculation = kIfItCan, .progress = abandon, .abandoned = &abandoned})
                  .status(),
              IsError(absl::StatusCode::kCancelled, "abandoned"));
}

}  // namespace
}  // namespace bitsift::model
