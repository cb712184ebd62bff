// On the real CPU back end, a seeded request's reply does not depend on what else is running.
#include <string>
#include <tuple>

#include "absl/strings/str_replace.h"
#include "kernels/devices.h"
#include "server/engine/engine.h"
#include "server/model/model.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/server/engine/group_engine.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

constexpr int kRequests = 16;
constexpr int kContext = 96;
constexpr int kReplyTokens = 24;

// Prompts of 1 to 61 tokens, in four families that share a prefix, with every kind of sampling.
std::vector<Request> SeededRequests(const model::StepLimits& limits, int count = kRequests) {
  const int vocabulary = limits.vocabulary;
  std::vector<Request> requests;
  for (int i = 0; i < count; ++i) {
    Tokens prompt = RandomTokens(i % 4, 1 + 4 * (i % kRequests));
    for (int32_t& token : prompt) token %= vocabulary;
    SamplingOptions sampling = {.values = {{"temperature", 0.5 * (i % 5)}}, .seed = i};
    if (i % 2 == 1) sampling.values["top_p"] = 0.9F;
    if (i % 3 == 1) sampling.values["top_k"] = 20;
    if (i % 3 == 2) sampling.values["repetition_penalty"] = 1.3F;
    if (i % 4 == 3) sampling.values["frequency_penalty"] = 0.5F;
    requests.push_back(
        {.input = prompt, .max_tokens = kReplyTokens, .sampling = sampling, .logprobs = true});
    // Each family then has both precisions, which must not share their prefix.
    if (limits.codec == Codec::kInt4Plus4 && i / 4 % 2 == 1) requests.back().weight_bits = 4;
    if (i % 5 == 2) requests.back().allowed_token_ids = {i, 300, 7, 300};
  }
  return requests;
}

// Log-probabilities must match to the bit: they show a changed sum long before a token does.
void ExpectSame(std::span<const Output> outputs, std::span<const Output> alone, const char* how) {
  for (size_t i = 0; i < alone.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "request " << i << ", " << how);
    EXPECT_OK(outputs[i].status);
    EXPECT_EQ(outputs[i].token_ids, alone[i].token_ids);
    EXPECT_EQ(outputs[i].logprobs, alone[i].logprobs);
  }
}

// The parameters are a fixture and a format.
class BatchInvarianceTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  static std::unique_ptr<model::Model> Load(int threads, model::ModelOptions options) {
    const auto& [family, format] = GetParam();
    if (format != "stored") options.weights.quantize = ParseFormat(format).value();
    options.context = kContext;
    options.max_batch = kRequests;
    return model::LoadModel(FixturePath("models/" + family),
                            OpenDevice("cpu", threads).value().backend, options)
        .value();
  }
};

TEST_P(BatchInvarianceTest, SeededRequestsGiveTheSameRepliesHoweverTheyRun) {
  const std::unique_ptr<model::Model> model = Load(/*threads=*/2, {});
  const std::vector<Request> requests = SeededRequests(model->limits());
  std::vector<Output> alone;
  for (const Request& request : requests) {
    alone.push_back(GroupEngine(*model).Run({&request, 1})[0]);  // with an empty cache
    ASSERT_EQ(alone.back().logprobs.size(), kReplyTokens);
  }

  GroupEngine engine(*model);
  ExpectSame(engine.Run(requests), alone, "together");
  const std::vector<Output> cached = engine.Run(requests);
  ExpectSame(cached, alone, "from the prefix cache");
  const int state_pages = model::RecurrentPages(model->limits().groups);
  for (const Output& output : cached) {
    const Usage& usage = output.usage;
    // A recurrent state gets a snapshot only in a prompt that is worth one.
    if (state_pages > 0 && usage.prompt_tokens < 56) continue;
    EXPECT_EQ(usage.cached_tokens, (usage.prompt_tokens - 1) / kPageTokens * kPageTokens);
  }

  const int64_t page_bytes = model->info().kv_cache_bytes / model->limits().pages;
  // Which sizes lead to a preemption depends on how many pages a state takes.
  int64_t preemptions = 0;
  for (int pages = 8; pages < 14 && preemptions == 0; ++pages) {
    const std::unique_ptr<model::Model> cramped = Load(
        /*threads=*/1,
        {.step_tokens = 19,
         .kv_cache_bytes =
             (pages * model::PagedGroups(model->limits().groups) + 2 * state_pages) * page_bytes});
    GroupEngine cramped_engine(*cramped);
    ExpectSame(cramped_engine.Run(requests), alone, "in small steps, with few pages");
    preemptions = cramped_engine.preemptions();
  }
  EXPECT_GT(preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Cpu, BatchInvarianceTest,
    testing::Combine(testing::Values("llama", "qwen2", "qwen3", "gpt2", "olmoe", "gemma4_text"),
                     testing::Values("stored", "int8", "int4", "fp8", "int4+4")),
    [](const auto& info) {
      return std::get<0>(info.param) + "_" +
             absl::StrReplaceAll(std::get<1>(info.param), {{"+", "plus"}});
    });

INSTANTIATE_TEST_SUITE_P(
    Hybrids, BatchInvarianceTest,
    testing::Combine(testing::Values("qwen3_5", "qwen3_next", "lfm2", "nemotron_h", "deepseek_v3"),
                     testing::Values("stored", "int4")),
    [](const auto& info) { return std::get<0>(info.param) + "_" + std::get<1>(info.param); });

// The parameter is a fixture. One with no MTP head is its own draft model, at fewer bits.
class PreemptedDraftsTest : public testing::TestWithParam<std::string> {};

TEST_P(PreemptedDraftsTest, RepliesAreThoseOfNoSpeculation) {
  const std::filesystem::path path = FixturePath(GetParam());
  const auto load = [&](model::ModelOptions options) {
    options.context = kContext;
    options.max_batch = kRequests;
    return model::LoadModel(path, OpenDevice("cpu", 1).value().backend, options).value();
  };
  const std::unique_ptr<model::Model> plain = load({});
  std::vector<Request> requests = SeededRequests(plain->limits(), 200);
  // Admission leaves room only for short replies.
  for (Request& request : requests) request.max_tokens.reset();
  const std::vector<Output> expected = GroupEngine(*plain).Run(requests);

  model::ModelOptions with_runner = {.speculation = model::Speculation::kMtp};
  if (GetParam().starts_with("models/")) {
    with_runner = {.speculation = model::Speculation::kAuto,
                   .draft = model::DraftModel{path, {.quantize = *ParseFormat("int6")}}};
  }
  for (model::ModelOptions options : {{.speculation = model::Speculation::kNgram}, with_runner}) {
    options.kv_cache_bytes = load(options)->info().kv_cache_bytes / 6;
    const std::unique_ptr<model::Model> cramped = load(options);
    GroupEngine engine(*cramped, {.ngrams = cramped->draft_runner() == nullptr, .draft_tokens = 4});
    const std::vector<Output> outputs = engine.Run(requests);
    ExpectSame(outputs, expected, "with drafts");
    int accepted = 0;
    for (const Output& output : outputs) accepted += output.usage.accepted_draft_tokens;
    EXPECT_GT(accepted, 0);
    EXPECT_GT(engine.preemptions(), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, PreemptedDraftsTest,
                         testing::Values("models/gemma3_text", "models/qwen3_next", "mtp/qwen3_5",
                                         "mtp/glm4_moe"),
                         [](const auto& info) {
                           return absl::StrReplaceAll(info.param, {{"/", "_"}});
                         });

}  // namespace
}  // namespace bitsift::engine
