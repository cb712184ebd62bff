// The selective head of models whose head has no upper plane.

#include <algorithm>

#include "kernels/quant/dither.h"
#include "kernels/quant/float_formats.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

class HeadCopyTest : public testing::Test {
 protected:
  static constexpr int kVocabulary = 4099;

  // Gemma 2 caps its logits, and Granite scales them.
  static std::unique_ptr<ModelCopy> Shape(const char* family, int vocabulary = kVocabulary,
                                          bool tied = false) {
    auto shape = std::make_unique<ModelCopy>(ModelFixture(family));
    shape->config.merge_patch(
        {{"vocab_size", vocabulary}, {"tie_word_embeddings", tied}, {"intermediate_size", 512}});
    return shape;
  }

  static ModelOptions WithHead(const char* format) {
    return {.weights = {*ParseFormat("int4+4"), *ParseFormat(format), /*random=*/true},
            .max_batch = 16};
  }

  static int64_t CopyBytes(const ModelCopy& shape, const char* format) {
    return Require(InspectModel(shape.Save(), WithHead(format).weights)).head_copy_bytes;
  }
};

TEST_F(HeadCopyTest, EveryKindOfSampleGetsTheWholeHeadsToken) {
  for (const auto& [family, format] : {std::pair{"gemma2", "bf16"}, {"granitemoe", "int8"}}) {
    const auto shape = Shape(family);
    ModelOptions options = WithHead(format);
    const auto selective = Load(shape->Save(), "cpu", options);
    ASSERT_TRUE(selective->info().selective_head) << family;
    options.full_head = true;
    const auto whole = Load(shape->Save(), "cpu", options);
    const auto replies = ContinueEveryKind(*whole, 16, 0, false);
    // Alone, since a step that reads the whole head for one sample does not scan.
    for (int i = 0; i < 16; ++i)
      EXPECT_EQ(ContinueEveryKind(*selective, 1, i, false)[0], replies[i]) << family << i;
    EXPECT_EQ(ContinueEveryKind(*selective, 16, 0, false), replies) << family;
  }
}

TEST_F(HeadCopyTest, AGreedyStepReadsTheCopyAndFewRowsOfTheHead) {
  const auto shape = Shape("llama");
  const auto model = Load(shape->Save(), "cpu", WithHead("f16"));
  const auto step_bytes = [&](const Steering& steering) {
    const int64_t before = model->decoded_bytes();
    SampleOnce(*model, steering);
    return model->decoded_bytes() - before;
  };
  const int64_t whole = step_bytes({.wants_logprob = true});
  const int64_t scanned = step_bytes({{.temperature = 0}});
  std::vector<float> logits(kVocabulary);
  Require(model->ReadLogits(logits));
  const int64_t dropped = std::ranges::count(logits, -kInfinity);
  EXPECT_GT(dropped, 0.8 * kVocabulary);
  // The last panel's padding counts as rows.
  const int64_t row_bytes = 2 * shape->config["hidden_size"].get<int64_t>();
  EXPECT_NEAR(whole - scanned, dropped * row_bytes - CopyBytes(*shape, "f16"), 32 * row_bytes);
}

TEST_F(HeadCopyTest, IsMadeOnlyWhereItIsWorthItsMemory) {
  const auto shape = Shape("llama");
  const int64_t bytes =
      QuantMatrix::BytesOf(kDitheredFormat, kVocabulary, shape->config["hidden_size"]);
  for (const char* format : {"f32", "bf16", "fp8", "int8", "int6"})
    EXPECT_EQ(CopyBytes(*shape, format), bytes) << format;
  for (const char* format : {"int4+4", "int5", "int4"})
    EXPECT_EQ(CopyBytes(*shape, format), 0) << format;
  EXPECT_EQ(CopyBytes(*Shape("llama", 4095), "bf16"), 0);
  EXPECT_EQ(CopyBytes(*Shape("llama", 100'000, /*tied=*/true), "int8"), 0);
}

TEST_F(HeadCopyTest, IsInThePlanAndGivesWayToTheContext) {
  const auto shape = Shape("llama");
  const int64_t copy = CopyBytes(*shape, "bf16");
  const auto load = [&](bool full_head, int64_t memory) {
    ModelOptions options = WithHead("bf16");
    options.max_batch = 1;
    options.full_head = full_head;
    options.sharing.free_at_start = memory;
    if (memory > 0) options.memory_fraction = 1;
    return Load(shape->Save(), "cpu", options);
  };
  // By default, the cache of one sequence holds one context.
  const auto plain = load(true, 0);
  const int64_t least = plain->info().device_bytes;
  EXPECT_FALSE(plain->info().selective_head);
  const ModelInfo roomy = load(false, least + copy)->info();
  EXPECT_TRUE(roomy.selective_head);
  EXPECT_EQ(roomy.weight_bytes, plain->info().weight_bytes + copy);
  EXPECT_EQ(roomy.device_bytes, least + copy);

  for (const int64_t memory : {least, least + copy - 1}) {
    const auto tight = load(false, memory);
    EXPECT_FALSE(tight->info().selective_head);
    EXPECT_EQ(tight->limits().context, plain->limits().context);
    EXPECT_THAT(tight->info().notes, testing::Contains(testing::HasSubstr("4-bit copy")));
  }
}

}  // namespace
}  // namespace bitsift::model
