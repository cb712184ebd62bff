// The models in tests/fixtures/mtp, and a way to run their heads. A failure throws.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "tests/server/model/every_token.h"

namespace bitsift::model {

inline constexpr std::array kMtpFixtures = {
    "qwen3_5",         "qwen3_5_moe_text", "qwen3_next",     "glm4_moe",     "glm4_moe_lite",
    "deepseek_v3_fp8", "gguf_qwen35",      "gguf_qwen35moe", "gguf_glm4moe", "gguf_glm_flash"};

// A folder, or a GGUF file.
std::filesystem::path MtpFixture(const std::string& name);

Model& DrafterOf(Model& model);

// Runs a text through a model and its MTP head: a prompt in two chunks, and then runs of one to
// three tokens, after each of which the head guesses one token further. Returns the
// log-probabilities of all the first guesses, and then of those second ones.
//
// Every step also has one token of each of so many `others` sequences.
std::vector<float> ScoreGuesses(Model& model, const std::vector<int32_t>& tokens, int others = 0);

// A fixture's text, and what `transformers` gives in place of ScoreGuesses.
Expected ExpectedGuessesOf(const std::string& name);

// Of ScoreGuesses, with no other sequence.
Trial GuessingTrial(const std::string& name, const std::string& device, Tolerance tolerance);

}  // namespace bitsift::model
