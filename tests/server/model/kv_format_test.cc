// Narrow KV caches on a model whose keys have huge biases, as Qwen2.5's do.

#include <cstring>
#include <numeric>

#include "kernels/quant/float_formats.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

// The Qwen2 fixture, with biases in the keys of its first layer. A head has eight channels, and
// RoPE turns channels 0 and 4 fastest, and 3 and 7 slowest.
class BiasedKeys : public ModelCopy {
 public:
  BiasedKeys(std::initializer_list<int> channels, float bias, double rope_theta)
      : ModelCopy(ModelFixture("qwen2")) {
    config["rope_parameters"]["rope_theta"] = rope_theta;
    const uint16_t bits = FloatToF16(bias);
    std::string& data = tensors.at("model.layers.0.self_attn.k_proj.bias").data;
    for (const int channel : channels)
      std::memcpy(&data[sizeof(bits) * channel], &bits, sizeof(bits));
  }

  // Expects no token to lose more than twice what the type costs at worst without the biases, and
  // perplexity under 1%. A layer that is kept in f16 may add what that costs. Returns what the
  // model says at its start.
  std::vector<std::string> ExpectHarmless(KvType type) const {
    ModelCopy unbiased(ModelFixture("qwen2"));
    unbiased.config = config;
    double most = 2 * Largest(ErrorsOf(unbiased.Save(), type));
    if (type != KvType::kF16) most += Largest(ErrorsOf(Save(), KvType::kF16));
    const std::vector<double> errors = ErrorsOf(Save(), type);
    EXPECT_LT(Largest(errors), most);
    EXPECT_LT(std::exp(std::reduce(errors.begin(), errors.end()) / std::ssize(errors)), 1.01);
    return Load(Save(), "cpu", {.kv_type = type})->info().notes;
  }

 private:
  static double Largest(const std::vector<double>& errors) {
    return std::max(std::ranges::max(errors), -std::ranges::min(errors));
  }

  // What each token's log-probability loses against an f32 cache.
  static std::vector<double> ErrorsOf(const std::filesystem::path& folder, KvType type) {
    const auto score = [&](KvType cache) {
      return Score(*Load(folder, "cpu", {.kv_type = cache}), ExpectedOf("qwen2").tokens, 37);
    };
    std::vector<double> errors;
    std::ranges::transform(score(KvType::kF32), score(type), std::back_inserter(errors),
                           std::minus());
    return errors;
  }
};

// RoPE hardly turns its slowest channels with this base.
constexpr double kHugeTheta = 1e14;

TEST(KvFormat, ABiasThatStandsStillIsSubtracted) {
  const BiasedKeys copy({3, 15}, 300, kHugeTheta);
  EXPECT_THAT(copy.ExpectHarmless(KvType::kInt8), testing::IsEmpty());
  EXPECT_THAT(copy.ExpectHarmless(KvType::kFp8),
              testing::Each(testing::Not(testing::HasSubstr("f16"))));
}

TEST(KvFormat, ALayerWhoseBiasTurnsStaysWideAndIsNamed) {
  const BiasedKeys copy({0, 10}, 300, 3000);
  EXPECT_THAT(
      copy.ExpectHarmless(KvType::kInt8),
      testing::ElementsAre("the KV cache is f16 in layer 0, where int8 would distort attention"));
  EXPECT_THAT(copy.ExpectHarmless(KvType::kFp8),
              testing::ElementsAre(testing::HasSubstr("f16 in layer 0, where fp8")));
}

TEST(KvFormat, AChannelThatTurnsOnlyOverTheWholeContextIsNotTakenForStill) {
  BiasedKeys copy({3, 15}, 300, 1e8);
  EXPECT_THAT(copy.ExpectHarmless(KvType::kInt8), testing::IsEmpty());
  copy.config["max_position_embeddings"] = 1 << 22;
  EXPECT_THAT(Load(copy.Save(), "cpu", {.kv_type = KvType::kInt8, .context = 64})->info().notes,
              testing::ElementsAre(testing::HasSubstr("in layer 0")));
}

// At 30,000, f16 has steps of 16.
TEST(KvFormat, TheDefaultCacheIsSmoothedOrWidenedWhereItMustBe) {
  EXPECT_THAT(BiasedKeys({3, 15}, 30000, kHugeTheta).ExpectHarmless(KvType::kF16),
              testing::IsEmpty());
  EXPECT_THAT(BiasedKeys({0, 10}, 30000, 3000).ExpectHarmless(KvType::kF16),
              testing::ElementsAre(testing::HasSubstr("f32 in layer 0, where f16")));
}

TEST(KvFormat, AWiderLayerStaysWithinTheMemoryThatWasGiven) {
  const ModelOptions options{.kv_type = KvType::kInt8, .kv_cache_bytes = 1 << 20};
  const auto narrow = Load(ModelFixture("qwen2"), "cpu", options);
  const auto mixed = Load(BiasedKeys({0, 10}, 300, 3000).Save(), "cpu", options);
  EXPECT_LE(mixed->info().kv_cache_bytes, options.kv_cache_bytes);
  EXPECT_LT(mixed->limits().pages, narrow->limits().pages);
}

}  // namespace
}  // namespace bitsift::model
