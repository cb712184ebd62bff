#include "tests/server/model/fixtures.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/devices.h"
#include "tests/kernels/device_data.h"

namespace bitsift {
namespace {

// Sequence 0 has the even pages, and sequence 1 the odd ones.
void AddRun(int sequence, int position, std::span<const int32_t> tokens, StepPlan& plan) {
  const auto length = static_cast<int32_t>(tokens.size());
  plan.runs.push_back({position, length});
  plan.tokens.insert(plan.tokens.end(), tokens.begin(), tokens.end());
  for (int page = 0; page * kPageTokens < position + length; ++page) {
    plan.pages.push_back(2 * page + sequence);
  }
}

}  // namespace

std::filesystem::path ModelFixture(const std::string& family) {
  return FixturePath("models/" + family);
}

Expected ExpectedOf(const std::string& family) {
  const Json json = Require(ReadJsonObject(ModelFixture(family) / "expected.json"));
  return {json.at("tokens"), json.at("logprobs")};
}

absl::StatusOr<std::unique_ptr<Model>> TryLoad(const std::filesystem::path& folder,
                                               std::string_view device,
                                               const ModelOptions& options) {
  ASSIGN_OR_RETURN(OpenedDevice opened, OpenDevice(device, 2));
  ModelOptions unchecked = options;
  unchecked.self_check = false;
  return LoadModel(folder, std::move(opened.backend), unchecked);
}

std::unique_ptr<Model> Load(const std::filesystem::path& folder, std::string_view device,
                            const ModelOptions& options) {
  return Require(TryLoad(folder, device, options));
}

std::vector<float> Score(Model& model, const std::vector<int32_t>& tokens, int chunk,
                         Precision precision) {
  const int inputs = static_cast<int>(tokens.size()) - 1;
  std::vector<float> logprobs;
  for (int done = 0; done < inputs; done += chunk) {
    const int length = std::min(chunk, inputs - done);
    StepPlan plan;
    AddRun(1, done / chunk, std::array{7}, plan);
    AddRun(0, done, std::span(tokens).subspan(done, length), plan);
    plan.runs.back().precision = precision;
    for (int i = 1; i <= length; ++i) {
      plan.sample_tokens.push_back(i);
      plan.samples.push_back({.forced_token = tokens[done + i], .want_logprob = true});
    }
    model.Submit(plan);
    const std::span<const SampleResult> results = Require(model.Collect());
    for (const SampleResult& result : results) logprobs.push_back(result.logprob);
  }
  return logprobs;
}

std::vector<float> ScoreDecoding(Model& model, const std::vector<int32_t>& tokens, int steps) {
  const int inputs = static_cast<int>(tokens.size()) - 1;
  std::vector<float> logprobs;
  for (int done = 0, step = 0; done < inputs; ++step) {
    const int length = step == 0 ? inputs - steps : 1;
    StepPlan plan{.sample_tokens = {0}, .samples = {{.forced_token = 7}}};
    AddRun(1, step, std::array{7}, plan);
    AddRun(0, done, std::span(tokens).subspan(done, length), plan);
    for (int i = 1; i <= length; ++i) {
      plan.sample_tokens.push_back(i);
      plan.samples.push_back({.forced_token = tokens[++done], .want_logprob = true});
    }
    model.Submit(plan);
    for (const SampleResult& result : Require(model.Collect()).subspan(1))
      logprobs.push_back(result.logprob);
  }
  return logprobs;
}

std::vector<int32_t> Continue(Model& model, const std::vector<int32_t>& prompt, int count,
                              bool ahead) {
  const auto prompt_tokens = static_cast<int32_t>(prompt.size());
  StepPlan fill;
  AddRun(0, 0, std::span(prompt).first(prompt_tokens - 1), fill);
  model.Submit(fill);
  Require(model.Collect());

  std::vector<int32_t> reply;
  const auto collect = [&] { reply.push_back(Require(model.Collect())[0].token); };
  for (int i = 0; i < count; ++i) {
    const int32_t token = i == 0 ? prompt.back() : ahead ? PendingToken(0) : reply.back();
    StepPlan plan{.sample_tokens = {0},
                  .samples = {{{.repetition_penalty = 2, .seed = 5}, prompt_tokens}}};
    AddRun(0, prompt_tokens - 1 + i, std::array{token}, plan);
    model.Submit(plan);
    if (!ahead || i > 0) collect();
  }
  if (ahead) collect();
  return reply;
}

std::vector<std::vector<int32_t>> ContinueEveryKind(Model& model, int count, int first,
                                                    bool ahead) {
  std::vector<std::vector<int32_t>> replies(count);
  const std::vector<uint32_t> mask(MaskWords(model.limits().vocabulary), 0xFEFEFEFE);
  const std::vector<LogitBias> biases = {{41, 3}, {77, 4}};
  const auto collect = [&] {
    const std::span<const SampleResult> results = Require(model.Collect());
    for (int i = 0; i < count; ++i) replies[i].push_back(results[i].token);
  };
  for (int position = 0; position < 3; ++position) {
    StepPlan plan;
    for (int i = 0; i < count; ++i) {
      const int number = first + i;
      StepPlan::Run run{position, 1, number % 2 == 0 ? Precision::kFull : Precision::kCoarse};
      if (number / 2 % 4 == 0) run.allowed_tokens = std::span(kSomeTokens).first(2 + number % 3);
      // In one step only, so that the others can still be replayed whole.
      if (position == 1 && run.allowed_tokens.empty() && number % 3 != 1) run.mask = mask;
      if (position == 1 && number % 3 == 1) run.biases = biases;
      plan.runs.push_back(run);
      plan.tokens.push_back(position == 0 ? number : ahead ? PendingToken(i) : replies[i].back());
      plan.pages.push_back(i);
      plan.sample_tokens.push_back(i);
      plan.samples.push_back({{.temperature = number / 2 % 4 == 1 ? 0.0F : 1.0F,
                               .top_k = number / 2 % 4 == 2 ? 9 : 0,
                               .seed = static_cast<uint64_t>(number)}});
    }
    model.Submit(plan);
    if (!ahead || position > 0) collect();
  }
  if (ahead) collect();
  return replies;
}

double MeanDifference(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(a[i] - b.at(i));
  return sum / a.size();
}

}  // namespace bitsift
