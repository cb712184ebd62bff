// The seeded models in tests/fixtures/gguf.
#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "base/json.h"
#include "server/hub/hub.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::checkpoint {

// "llama", "low_bits" and "scaled" have every type of tensor between them, and "qwen2" is split.
inline constexpr std::array kGgufFixtures = {
    "llama", "mistral",    "mixtral", "qwen2",     "qwen3",         "qwen3moe",
    "olmoe", "granitemoe", "gemma2",  "gemma3",    "phi3",          "gptneox",
    "gpt2",  "low_bits",   "scaled",  "fused_qkv", "fused_experts", "fused_stacks"};

// These have no tokenizer and no checksums. Those that end in "_old" are as earlier converters
// wrote them.
inline constexpr std::array kGgufFamilyFixtures = {
    "qwen35",     "qwen35moe",      "qwen3next",      "qwen3next_old",
    "lfm2",       "lfm2moe",        "lfm3",           "gemma4",
    "gemma4_moe", "mistral3",       "mistral3_small", "smollm3",
    "olmo2",      "granite",        "granite4",       "muse_glimmer",
    "qwen2vl",    "qwen3vl",        "qwen3vlmoe",     "gpt_oss",
    "glm4moe",    "minimax_m2",     "laguna",         "laguna_full",
    "deepseek2",  "deepseek2_old",  "glm_flash",      "mistral4",
    "nemotron_h", "nemotron_h_moe", "granitehybrid",  "granitehybrid_dense"};

struct GgufFixture {
  explicit GgufFixture(const std::string& name)
      : path(Require(hub::ResolveModel(FixturePath("gguf/" + name).string(), {}))),
        expected(Require(ReadJsonObject(path.parent_path() / "expected.json"))),
        tokens(expected.at("tokens").get<std::vector<int32_t>>()),
        logprobs(expected.at("logprobs").get<std::vector<float>>()) {}

  std::filesystem::path path;
  Json expected;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;  // of each token after the first, from `transformers`
};

}  // namespace bitsift::checkpoint
