// Sliding windows in a real model, from the memory plan through the scheduler to the kernels.
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/devices.h"
#include "kernels/random.h"
#include "server/engine/engine.h"
#include "server/model/model.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

// Gemma 3's pattern of layers, with heads so small that a whole context takes a moment.
class GemmaWindows : public testing::Test {
 protected:
  static constexpr int kContext = 32768;
  static constexpr int kWindow = 1024;
  static constexpr int kHeadSize = 16;

  GemmaWindows() {
    const Json config = {{"model_type", "gemma3_text"}, {"vocab_size", 64},
                         {"hidden_size", 32},           {"intermediate_size", 32},
                         {"num_hidden_layers", 6},      {"num_attention_heads", 1},
                         {"num_key_value_heads", 1},    {"head_dim", kHeadSize},
                         {"query_pre_attn_scalar", 1},  {"sliding_window", kWindow}};
    folder_.Write("config.json", config.dump());
  }

  std::unique_ptr<Model> LoadWith(int context, int max_batch) const {
    return LoadModel(folder_.path(), OpenDevice("cpu", 2).value().backend,
                     {.weights = {.random = true}, .context = context, .max_batch = max_batch})
        .value();
  }

  static std::vector<int32_t> Tokens(int count) {
    std::vector<int32_t> tokens(count);
    for (int i = 0; i < count; ++i) tokens[i] = static_cast<int32_t>(RandomBits(3, i) % 64);
    return tokens;
  }

  static Output Continue(Engine& engine, const std::vector<int32_t>& prompt) {
    Request request{.input = prompt, .logprobs = true};
    request.max_tokens = 20;
    request.sampling.temperature = 0;
    return engine.Submit(request).value().WaitUntilFinished();
  }

  TempFolder folder_;
};

TEST_F(GemmaWindows, AWholeContextRunsInLittleMoreThanTheLeastMemoryAndIsThenCached) {
  const auto model = LoadWith(kContext, 1);
  constexpr double kBytesPerPosition = 2 * kHeadSize * sizeof(uint16_t);
  EXPECT_EQ(model->limits().context, kContext);
  // With heads this small the token history is 5% of the cache; in a real model it is negligible.
  const int64_t history = int64_t{model->limits().history_pages} * kPageTokens * sizeof(int32_t);
  EXPECT_LE(model->info().kv_cache_bytes - history,
            1.15 * kBytesPerPosition * (kContext + 5 * kWindow));

  std::vector<int32_t> chat = Tokens(kContext - 100);
  Engine engine(*model, nullptr);
  const Output first = Continue(engine, chat);
  ASSERT_EQ(first.token_ids.size(), 20);
  chat.insert(chat.end(), first.token_ids.begin(), first.token_ids.end());
  chat.push_back(1);
  const Output second = Continue(engine, chat);
  EXPECT_GE(second.usage.cached_tokens, std::ssize(chat) - 2 - kPageTokens);

  // A cache with room for every page reads the second turn afresh.
  const auto roomy = LoadWith(kContext, 8);
  Engine fresh(*roomy, nullptr);
  EXPECT_EQ(second.logprobs, Continue(fresh, chat).logprobs);
}

}  // namespace
}  // namespace bitsift
