// The seeded models in tests/fixtures/models, and ways to run them. A failure throws.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "server/model/model.h"
#include "server/model/run/plan_builder.h"
#include "tests/testing.h"

namespace bitsift::model {

inline constexpr std::array kFixtureFamilies = {"llama", "qwen2", "qwen3", "gpt2"};
inline constexpr std::array kOtherDenseFamilies = {"mistral", "gemma2",  "gemma3_text", "gemma3",
                                                   "phi3",    "gpt_neo", "gpt_neox"};
inline constexpr std::array kMixtureFamilies = {"mixtral", "qwen3_moe", "olmoe", "granitemoe"};

inline constexpr std::array kHybridFamilies = {"qwen3_5",    "qwen3_5_moe_text", "qwen3_next",
                                               "lfm2",       "lfm2_moe",         "lfm3",
                                               "nemotron_h", "granitemoehybrid", "granite_mamba"};
inline constexpr std::array kLatentFamilies = {"deepseek_v3", "glm4_moe_lite", "mistral4"};
inline constexpr std::array kRecentFamilies = {
    "gemma4_text", "gemma4",       "mistral3",     "smollm3",    "olmo3",
    "granite",     "muse_glimmer", "gpt_oss",      "glm4_moe",   "minimax_m2",
    "laguna",      "qwen3_vl",     "qwen3_vl_moe", "qwen2_5_vl", "idefics3"};

std::filesystem::path ModelFixture(const std::string& family);

// A text, and what `transformers` gives each token after the first.
struct Expected {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
};
Expected ExpectedOf(const std::string& family);

// Without a GPU's self-check, which takes longer than most tests under a simulator.
absl::StatusOr<std::unique_ptr<Model>> TryLoad(const std::filesystem::path& folder,
                                               std::string_view device,
                                               const ModelOptions& options = {});
std::unique_ptr<Model> Load(const std::filesystem::path& folder, std::string_view device,
                            const ModelOptions& options = {});

// Runs the builder's next step, and returns the samples of all its runs.
std::vector<SampleResult> RunStep(Model& model, PlanBuilder& builder);

// Runs a new sequence of one token, and returns its sample.
SampleResult SampleOnce(Model& model, const Steering& steering, int32_t forced_token = kNoToken,
                        TokenFilter filter = {}, Precision precision = Precision::kFull);

// The log-probability of each token after the first, from steps of `chunk` tokens. Each step also
// runs another sequence, whose pages lie between this one's.
std::vector<float> Score(Model& model, const std::vector<int32_t>& tokens, int chunk,
                         Precision precision = Precision::kFull);

// The same, from a prompt in two uneven chunks and then `steps` decode steps, each of which a GPU
// repeats as a graph.
std::vector<float> ScoreDecoding(Model& model, const std::vector<int32_t>& tokens, int steps);

// The log-probability of the token after each of these prefixes, from one step that runs them all.
std::vector<float> ScoreEnds(Model& model, const std::vector<int32_t>& tokens,
                             std::initializer_list<int> lengths);

// Draws `count` tokens after the prompt, with penalties. If `ahead`, each step is submitted before
// the one before it is collected.
std::vector<int32_t> Continue(Model& model, const std::vector<int32_t>& prompt, int count,
                              bool ahead);

inline constexpr std::array kSomeTokens = {2, 40, 41, 300};

// Runs `count` sequences together, from number `first`, and returns three tokens of each. Their
// numbers give them, in turn, every precision, way of reading the head, mask and bias; some, 0
// among them, allow only kSomeTokens.
std::vector<std::vector<int32_t>> ContinueEveryKind(Model& model, int count, int first, bool ahead);

double MeanDifference(const std::vector<float>& a, const std::vector<float>& b);

}  // namespace bitsift::model
