// A draft model beside its target, in one memory plan.

#include "kernels/devices.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/drafts/guesses.h"
#include "tests/server/model/forwarding_backend.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

ModelOptions Drafted(const std::string& family, ModelOptions options = {}) {
  options.speculation = Speculation::kAuto;
  options.draft = {ModelFixture(family)};
  return options;
}

// Counts all the device memory but that of matrices and the back end's own scratch.
class AllocationCounter final : public ForwardingBackend {
 public:
  AllocationCounter() : ForwardingBackend(Require(OpenDevice("cpu", 1)).backend) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(Buffer buffer, ForwardingBackend::Allocate(bytes));
    held += bytes;
    auto free = [this, bytes, inner = buffer.get_deleter()](std::byte* memory) {
      held -= bytes;
      inner(memory);
    };
    return Buffer(buffer.release(), std::move(free));
  }

  int64_t held = 0;
};

TEST(DraftModel, EachRunnerGivesTheBitsThatItDoesAlone) {
  const std::vector<int32_t> text = Shortened(ExpectedOf("llama"), 50).tokens;
  const auto scores = [&](Model& model) { return ScoreDecoding(model, text, 5); };
  const WeightOptions int4 = {*ParseFormat("int4")};
  const std::vector<float> alone = scores(*Load(ModelFixture("llama"), "cpu"));
  for (const char* family : {"gpt2", "mistral", "qwen3_next", "deepseek_v3", "gemma4_text"}) {
    ModelOptions options = Drafted(family);
    options.draft->weights = int4;
    const auto model = Load(ModelFixture("llama"), "cpu", options);
    EXPECT_EQ(scores(DrafterOf(*model)), scores(*Load(ModelFixture(family), "cpu", {int4})))
        << family;
    EXPECT_EQ(scores(*model), alone) << family;
    EXPECT_GT(DrafterOf(*model).limits().drafts, 0);
    EXPECT_FALSE(DrafterOf(*model).limits().reads_hidden_states);
  }
}

TEST(DraftModel, TheTargetsSizesIncludeIt) {
  const ModelInfo target = Load(ModelFixture("llama"), "cpu")->info();
  const ModelInfo draft = Load(ModelFixture("qwen3"), "cpu")->info();
  const ModelInfo both = Load(ModelFixture("llama"), "cpu", Drafted("qwen3"))->info();
  EXPECT_EQ(both.drafter, "a draft model (qwen3, bf16)");
  EXPECT_EQ(both.drafter_bytes, draft.weight_bytes);
  EXPECT_EQ(both.weight_bytes, target.weight_bytes + draft.weight_bytes);
  EXPECT_EQ(both.kv_cache_bytes, target.kv_cache_bytes + draft.kv_cache_bytes);
  EXPECT_EQ(both.device_bytes, both.weight_bytes + both.kv_cache_bytes + both.scratch_bytes);
  EXPECT_EQ(both.parameters, target.parameters);
}

TEST(DraftModel, ThePlanCoversWhatADrafterAllocates) {
  for (const auto& [path, options] :
       {ModelOrder{ModelFixture("llama"), Drafted("qwen3_next")},
        ModelOrder{MtpFixture("qwen3_5"), {.speculation = Speculation::kMtp}}}) {
    auto backend = std::make_unique<AllocationCounter>();
    const AllocationCounter& counter = *backend;
    const auto model = Require(LoadModel(path, std::move(backend), options));
    // Vectors are allocated too, and are a few KiB of the weights.
    EXPECT_NEAR(counter.held + counter.ScratchBytes({}),
                model->info().kv_cache_bytes + model->info().scratch_bytes, 16 << 10);
  }
}

TEST(DraftModel, BothPoolsHoldAsManyTokensWithinOneKvCache) {
  const auto whole = Load(ModelFixture("llama"), "cpu", Drafted("qwen3"));
  const int64_t five_pages = 5 * whole->info().kv_cache_bytes / whole->limits().pages;
  ModelOptions options = Drafted("qwen3", {.kv_cache_bytes = five_pages});
  const auto model = Load(ModelFixture("llama"), "cpu", options);
  EXPECT_EQ(model->info().kv_cache_bytes, five_pages);
  for (const StepLimits& limits : {model->limits(), DrafterOf(*model).limits()}) {
    EXPECT_EQ(limits.pages, 5);
    EXPECT_EQ(limits.context, 80);
  }
  options.context = 81;
  EXPECT_THAT(TryLoad(ModelFixture("llama"), "cpu", options).status(),
              IsError(absl::StatusCode::kResourceExhausted,
                      "with the draft model: a context of 81 tokens needs"));
}

TEST(DraftModel, EveryKindOfPairCanRunItsContext) {
  constexpr int64_t kCacheBytes = 320 << 10;
  for (const char* target : {"llama", "mistral", "qwen3_next"}) {
    for (const char* draft : {"qwen3", "gemma2", "qwen3_5"}) {
      const auto model =
          Load(ModelFixture(target), "cpu", Drafted(draft, {.kv_cache_bytes = kCacheBytes}));
      EXPECT_LE(model->info().kv_cache_bytes, kCacheBytes);
      const StepLimits& limits = DrafterOf(*model).limits();
      EXPECT_EQ(limits.context, model->limits().context);
      EXPECT_GE(limits.pages, PagesForContext(limits.groups, limits.context)) << target << draft;
      EXPECT_GE(limits.history_pages, PagesFor(limits.context));
    }
  }
}

TEST(DraftModel, AShorterContextIsOnlyItsOwn) {
  const auto model = Load(ModelFixture("llama"), "cpu", Drafted("gpt2", {.context = 400}));
  EXPECT_EQ(model->limits().context, 400);
  EXPECT_EQ(DrafterOf(*model).limits().context, 256);
  EXPECT_THAT(model->info().notes, testing::Contains(testing::HasSubstr("context of 256 tokens")));
}

TEST(DraftModel, APairLeavesRoomForItsReplacement) {
  constexpr int64_t kBudget = 64 << 20;
  const ModelOptions options = Drafted(
      "qwen3",
      {.memory_fraction = 1, .sharing = {.free_at_start = kBudget, .may_be_replaced = true}});
  EXPECT_NEAR(Load(ModelFixture("llama"), "cpu", options)->info().device_bytes, kBudget / 2.0,
              kBudget / 100.0);
}

TEST(DraftModel, APairThatCannotFitFailsBeforeAWeightIsRead) {
  ModelCopy vast(ModelFixture("llama"));
  vast.config.merge_patch(
      {{"hidden_size", 1 << 16}, {"intermediate_size", 1 << 16}, {"num_hidden_layers", 1000}});
  ModelOptions options = {.speculation = Speculation::kAuto,
                          .draft = DraftModel{vast.Save(), {.random = true}}};
  options.progress = [](std::string_view task, int64_t, int64_t) { ADD_FAILURE() << task; };
  EXPECT_THAT(
      TryLoad(ModelFixture("llama"), "cpu", options).status(),
      IsError(absl::StatusCode::kResourceExhausted, "with the draft model: the model needs"));
}

TEST(DraftModel, ItsVocabularyMustBeTheTargets) {
  ModelOptions options = Drafted("qwen3", {.weights = {.vocabulary = 300}});
  EXPECT_THAT(TryLoad(ModelFixture("llama"), "cpu", options).status(),
              IsError(kInvalid, "the draft model: its vocabulary has 331 tokens"));
  options.draft->weights.vocabulary = 300;
  EXPECT_EQ(DrafterOf(*Load(ModelFixture("llama"), "cpu", options)).limits().vocabulary, 300);
}

TEST(DraftModel, ItsFaultsAreNamedAsItsOwn) {
  ModelCopy copy(ModelFixture("qwen2"));
  copy.tensors["model.norm.weight"].data.replace(10, 2, "\xFF\x7F");
  ModelOptions options = {.speculation = Speculation::kAuto, .draft = DraftModel{copy.Save()}};
  EXPECT_THAT(TryLoad(ModelFixture("llama"), "cpu", options).status(),
              IsError(kInvalid, "the draft model: the tensor model.norm.weight: a weight is NaN"));
  options.speculation = Speculation::kNgram;
  EXPECT_THAT(TryLoad(ModelFixture("llama"), "cpu", options).status(),
              IsError(kInvalid, "needs --speculate auto"));
}

TEST(DraftModel, ItTakesThePlaceOfAnMtpHead) {
  const auto model = Load(MtpFixture("qwen3_5"), "cpu", Drafted("qwen3"));
  EXPECT_THAT(model->info().drafter, testing::StartsWith("a draft model"));
}

}  // namespace
}  // namespace bitsift::model
