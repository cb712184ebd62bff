// LongRoPE through the engine, which must change a sequence's factors as it grows.
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/devices.h"
#include "server/engine/engine.h"
#include "server/model/model.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

TEST(LongRope, ScoresAndRepliesAreThoseOfTransformersAtEveryLength) {
  ASSERT_OK_AND_ASSIGN(OpenedDevice cpu, OpenDevice("cpu", 2));
  ASSERT_OK_AND_ASSIGN(const auto model,
                       model::LoadModel(FixturePath("models/phi3"), std::move(cpu.backend),
                                        {.kv_type = KvType::kF32}));
  Engine engine(*model, nullptr);
  const Json cases = ReadJsonObject(FixturePath("longrope.json")).value().at("cases");
  ASSERT_EQ(cases.size(), 4);
  // The second round finds the pages of both kinds of factor in the prefix cache.
  for (int round = 0; round < 2; ++round) {
    std::vector<Reply> replies;
    for (const Json& spec : cases) {
      Request request{.input = spec.at("prompt").get<std::vector<int32_t>>(), .logprobs = true};
      if (spec.contains("reply")) {
        request.max_tokens = static_cast<int>(spec.at("reply").size());
        request.sampling.values["temperature"] = 0;
      } else {
        request.task = Task::kScore;
      }
      replies.push_back(engine.Submit(request).value());
    }
    for (size_t i = 0; i < cases.size(); ++i) {
      EXPECT_THAT(replies[i].WaitUntilFinished().logprobs,
                  testing::Pointwise(testing::FloatNear(1e-4),
                                     cases[i].at("logprobs").get<std::vector<float>>()))
          << "case " << i << ", round " << round;
    }
  }
}

}  // namespace
}  // namespace bitsift::engine
