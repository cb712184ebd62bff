// Whole models through the cache, against the same without it.

#include <numeric>

#include "server/model/load/cached_loading.h"
#include "server/weight_cache/weight_cache.h"
#include "tests/server/model/drafts/guesses.h"
#include "tests/server/model/offset_heads.h"

namespace bitsift::model {
namespace {

class CachedLoadingTest : public testing::Test {
 protected:
  // The log-probabilities of a text, and of any drafter's guesses.
  static std::vector<float> Results(const std::filesystem::path& path,
                                    const ModelOptions& options) {
    std::vector<int32_t> tokens(36);
    std::iota(tokens.begin(), tokens.end(), 1);
    const auto model = Load(path, "cpu", options);
    if (model->draft_runner() != nullptr) return ScoreGuesses(*model, tokens, /*others=*/0);
    return Score(*model, tokens, /*chunk=*/16);
  }

  weight_cache::Outcome Through(ModelOptions options,
                                const std::function<void(const ModelOptions&)>& load) const {
    weight_cache::WeightCache cache({folder_.path() / "weights", 100 << 20});
    options.weights.cache = &cache;
    load(options);
    return cache.Commit().value().at(0);
  }

  // Requires the results of an uncached load.
  weight_cache::Outcome Start(const std::filesystem::path& path,
                              const ModelOptions& options) const {
    const std::vector<float> expected = Results(path, options);
    return Through(options, [&](const ModelOptions& cached) {
      EXPECT_EQ(Results(path, cached), expected) << path;
    });
  }

  void ExpectCachedAhead(const std::filesystem::path& path, const ModelOptions& options) const {
    const auto ahead = Through(options, [&](const ModelOptions& cached) {
      EXPECT_OK(QuantizeAhead(path, cached.weights, 1, {}));
    });
    const weight_cache::Outcome start = Start(path, options);
    EXPECT_GT(ahead.quantized_bytes, 0) << path;
    EXPECT_EQ(start.read_bytes, ahead.quantized_bytes) << path;
    EXPECT_EQ(start.quantized_bytes, 0) << path;
  }

  const TempFolder folder_;
  const ModelOptions int4_ = {.weights = {.quantize = *ParseFormat("int4")}};
};

TEST_F(CachedLoadingTest, EveryFamilyGivesTheSameBits) {
  for (const auto& fixture : std::filesystem::directory_iterator(FixturePath("models")))
    ExpectCachedAhead(fixture.path(), int4_);
}

TEST_F(CachedLoadingTest, SoDoCentredHeads) {
  ExpectCachedAhead(OffsetModel::OfHead().Save(), int4_);
  ExpectCachedAhead(OffsetModel::OfTiedHead().Save(), int4_);
  ExpectCachedAhead(OffsetModel::OfHeadInputs().Save(), int4_);
}

TEST_F(CachedLoadingTest, EachSettingHasItsOwnMatrices) {
  const auto format = [](const char* name) { return *ParseFormat(name); };
  for (const WeightOptions& weights :
       std::vector<WeightOptions>{{.quantize = format("int8")},
                                  {.quantize = format("int8row")},
                                  {.quantize = format("fp8")},
                                  {.quantize = format("int4+4")},
                                  {.quantize = format("int8"), .quantize_head = format("int4")},
                                  {.quantize_head = format("int4")},
                                  {.quantize = format("int8"), .rounding_seed = 1},
                                  {.quantize = format("int8"), .rounding_seed = 2},
                                  {.quantize = format("int8"), .vocabulary = 100}}) {
    EXPECT_GT(Start(ModelFixture("llama"), {.weights = weights}).quantized_bytes, 0);
    EXPECT_EQ(Start(ModelFixture("llama"), {.weights = weights}).quantized_bytes, 0);
  }
}

TEST_F(CachedLoadingTest, AnMtpHeadJoinsItsModelsEntry) {
  ModelOptions guessing = int4_;
  guessing.speculation = Speculation::kMtp;
  ExpectCachedAhead(MtpFixture("glm4_moe_lite"), guessing);

  const std::filesystem::path path = MtpFixture("qwen3_5");
  const weight_cache::Outcome alone = Start(path, int4_);
  const weight_cache::Outcome with_head = Start(path, guessing);
  EXPECT_EQ(with_head.read_bytes, alone.quantized_bytes);
  EXPECT_GT(with_head.quantized_bytes, 0);
  EXPECT_EQ(Start(path, guessing).quantized_bytes, 0);
}

}  // namespace
}  // namespace bitsift::model
