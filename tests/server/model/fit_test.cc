#include "server/model/fit/fit.h"

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "kernels/devices.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/quantized_fixtures.h"

namespace bitsift::model {
namespace {

absl::StatusOr<Forecast> ForecastOnCpu(const ModelOrder& order) {
  const auto backend = OpenDevice("cpu", 2).value().backend;
  ASSIGN_OR_RETURN(const ModelOutline outline, OutlineModel(order));
  return ForecastLoad(outline, order.options, FreeMemory::Measure(*backend), *backend);
}

void ExpectForecastIsThePlan(const ModelOrder& order) {
  SCOPED_TRACE(order.path);
  ASSERT_OK_AND_ASSIGN(const Forecast forecast, ForecastOnCpu(order));
  const auto model = Load(order.path, "cpu", order.options);
  EXPECT_EQ(forecast.weight_bytes, model->info().weight_bytes);
  EXPECT_EQ(forecast.context, model->limits().context);
  // The probe may add a few vectors of corrections.
  EXPECT_NEAR(forecast.total_bytes(), model->info().device_bytes, forecast.total_bytes() / 200.0);
}

// The outline from a folder's settings, without its weights.
ModelOutline OutlineWithoutWeights(const ModelOrder& order) {
  const TempFolder folder;
  for (const auto& file : std::filesystem::directory_iterator(order.path)) {
    if (file.path().extension() == ".json") std::filesystem::copy(file, folder.path());
  }
  return OutlineModel({folder.path(), order.options}).value();
}

void ExpectConfigTellsTheWeights(const ModelOrder& order) {
  SCOPED_TRACE(order.path);
  const ModelOutline exact = OutlineModel(order).value();
  const ModelOutline estimate = OutlineWithoutWeights(order);
  EXPECT_FALSE(exact.from_config);
  EXPECT_TRUE(estimate.from_config);
  EXPECT_EQ(estimate.model.info.parameters, exact.model.info.parameters);
  const int64_t bytes = exact.model.info.weight_bytes;
  EXPECT_NEAR(estimate.model.info.weight_bytes, bytes, bytes / 50.0);
}

TEST(Forecast, IsWhatEachFamilyThenPlans) {
  for (const auto& family : std::filesystem::directory_iterator(FixturePath("models"))) {
    ExpectForecastIsThePlan({family, {.max_batch = 3}});
    ExpectForecastIsThePlan({family, {.weights = {*ParseFormat("int4")}, .context = 100}});
  }
}

TEST(Forecast, CountsDrafters) {
  for (const auto& fixture : std::filesystem::directory_iterator(FixturePath("mtp"))) {
    const std::filesystem::path file = fixture.path() / "model.gguf";
    const ModelOrder order = {exists(file) ? file : fixture.path(),
                              {.max_batch = 2, .speculation = Speculation::kAuto}};
    ExpectForecastIsThePlan(order);
    EXPECT_GT(ForecastOnCpu(order).value().optional_bytes, 0) << order.path;
  }
  ExpectForecastIsThePlan(
      {ModelFixture("llama"),
       {.speculation = Speculation::kAuto, .draft = DraftModel{ModelFixture("qwen3")}}});
}

TEST(Forecast, ShortensTheContextAndFailsAsALoadDoes) {
  ModelOrder order = {ModelFixture("qwen3"), {.kv_cache_bytes = 40'000}};
  ExpectForecastIsThePlan(order);
  order.options.context = ForecastOnCpu(order).value().context + 1;
  const absl::Status refusal = ForecastOnCpu(order).status();
  EXPECT_THAT(refusal, IsError(absl::StatusCode::kResourceExhausted, "KV cache"));
  EXPECT_EQ(refusal, TryLoad(order.path, "cpu", order.options).status());
}

TEST(Outline, AConfigTellsThePlainWeightsOfEachFamily) {
  for (const auto& family : std::filesystem::directory_iterator(FixturePath("models"))) {
    ExpectConfigTellsTheWeights({family});
    ExpectConfigTellsTheWeights({family, {.weights = {*ParseFormat("int4")}}});
  }
}

TEST(Outline, AConfigTellsTheQuantizedWeightsOfEachMethod) {
  // The settings of the first three do not list the modules that were left unquantized. Those of
  // the last are also those of checkpoints whose scales are float32, and its own are bytes.
  const std::set<std::string> untold = {"gemma4_nvfp4", "kimi_k25_int4", "laguna_int4",
                                        "fp8_block_experts"};
  for (const char* fixture : kQuantizedFixtures) {
    if (!untold.contains(fixture)) ExpectConfigTellsTheWeights({ModelFixture(Quantized(fixture))});
  }
  for (const auto& folder : std::filesystem::directory_iterator(FixturePath("native")))
    ExpectConfigTellsTheWeights({folder});
}

TEST(Outline, AConfigTellsOfAnMtpHead) {
  const ModelOrder order = {FixturePath("mtp/qwen3_5"),
                            {.weights = {*ParseFormat("int8")}, .speculation = Speculation::kAuto}};
  EXPECT_EQ(OutlineWithoutWeights(order).mtp_head.value().value().info.weight_bytes,
            OutlineModel(order).value().mtp_head.value().value().info.weight_bytes);
}

TEST(MemoryPlan, AModelsCacheDoesNotDependOnThoseBeforeIt) {
  const auto load = [](MemorySharing sharing) {
    sharing.free_at_start = 256 << 20;
    return Load(ModelFixture("qwen3"), "cpu", {.max_batch = 1024, .sharing = sharing})->info();
  };
  const ModelInfo first = load({});
  ASSERT_LT(first.device_bytes, (256 << 20) * 0.9 / 2);
  EXPECT_EQ(load({.taken = first.device_bytes}).kv_cache_bytes, first.kv_cache_bytes);
  EXPECT_LT(load({.taken = 180 << 20}).kv_cache_bytes, first.kv_cache_bytes);
}

}  // namespace
}  // namespace bitsift::model
