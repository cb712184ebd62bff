#include "tests/server/model/drafts/guesses.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "tests/kernels/device_data.h"

namespace bitsift::model {
namespace {

constexpr int kPromptChunks = 2;

// Where ScoreGuesses ends each run. The last leaves room for the token that a second guess scores.
std::vector<int> RunEnds(int tokens) {
  std::vector<int> ends = {13, 30};
  while (ends.back() < tokens - 3)
    ends.push_back(std::min<int>(ends.back() + 1 + ends.size() % 3, tokens - 3));
  return ends;
}

// Starts a step with the next token of each other sequence.
void AddOthers(int others, int step, const Steering& steering, PlanBuilder& builder) {
  for (int other = 1; other <= others; ++other) {
    builder.AddRun(other, step, std::array{other});
    builder.AddSample(0, &steering, other);
  }
}

}  // namespace

std::filesystem::path MtpFixture(const std::string& name) {
  const std::filesystem::path folder = FixturePath("mtp/" + name);
  return name.starts_with("gguf") ? folder / "model.gguf" : folder;
}

Model& DrafterOf(Model& model) {
  if (model.draft_runner() == nullptr) throw std::runtime_error("the model has no drafter");
  return dynamic_cast<Model&>(*model.draft_runner());
}

std::vector<float> ScoreGuesses(Model& model, const std::vector<int32_t>& tokens, int others) {
  Model& head = DrafterOf(model);
  const Steering scored = {.wants_logprob = true};
  const int32_t spare_slot = model.limits().history_pages * kPageTokens - 1;
  PlanBuilder of_model(model.limits());
  PlanBuilder of_head(head.limits());
  std::vector<float> first;
  std::vector<float> second;
  int steps = 0;
  int head_steps = 0;
  for (const int end : RunEnds(static_cast<int>(tokens.size()))) {
    const auto start = static_cast<int>(first.size());
    const bool is_prompt = steps < kPromptChunks;
    AddOthers(others, steps++, scored, of_model);
    of_model.AddRun(0, start, std::span(tokens).subspan(start, end - start));
    for (int i = start; i < end && !is_prompt; ++i) of_model.AddSample(i - start, &scored, 0);
    RunStep(model, of_model);

    AddOthers(others, head_steps++, scored, of_head);
    of_head.AddRun(0, start, std::span(tokens).subspan(start + 1, end - start));
    std::vector<int32_t> slots;
    for (int i = start; i < end; ++i) {
      slots.push_back(of_model.SlotOf(0, i));
      of_head.AddSample(i - start, &scored, tokens[i + 2]);
    }
    of_head.JoinWith(slots);
    of_head.KeepHiddenState(spare_slot);
    const std::vector<SampleResult> samples = RunStep(head, of_head);
    for (const SampleResult& sample : std::span(samples).subspan(others))
      first.push_back(sample.logprob);

    AddOthers(others, head_steps++, scored, of_head);
    of_head.AddRun(0, end, std::array{tokens[end + 1]});
    of_head.JoinWith(std::array{spare_slot});
    of_head.AddSample(0, &scored, tokens[end + 2]);
    second.push_back(RunStep(head, of_head).back().logprob);
  }
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Expected ExpectedGuessesOf(const std::string& name) {
  const Json json = Require(ReadJsonObject(FixturePath("mtp/" + name) / "expected.json"));
  Expected expected = {json.at("tokens"), json.at("first_guesses")};
  const std::vector<int> ends = RunEnds(static_cast<int>(expected.tokens.size()));
  expected.logprobs.resize(ends.back());
  for (const int end : ends) expected.logprobs.push_back(json.at("second_guesses").at(end - 1));
  return expected;
}

Trial GuessingTrial(const std::string& name, const std::string& device, Tolerance tolerance) {
  return {.model = MtpFixture(name),
          .expected = ExpectedGuessesOf(name),
          .device = device,
          .tolerance = tolerance,
          .speculation = Speculation::kMtp,
          .score = [](Model& model, const auto& tokens) { return ScoreGuesses(model, tokens); }};
}

}  // namespace bitsift::model
