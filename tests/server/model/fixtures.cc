#include "tests/server/model/fixtures.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/devices.h"
#include "tests/kernels/device_data.h"

namespace bitsift::model {
namespace {

std::vector<SampleResult> CollectSamples(Model& model) {
  std::vector<SampleResult> samples;
  for (const RunResult& run : Require(model.Collect()))
    samples.insert(samples.end(), run.samples.begin(), run.samples.end());
  return samples;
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

std::vector<SampleResult> RunStep(Model& model, PlanBuilder& builder) {
  model.Submit(builder.TakePlan());
  return CollectSamples(model);
}

SampleResult SampleOnce(Model& model, const Steering& steering, int32_t forced_token,
                        TokenFilter filter, Precision precision) {
  PlanBuilder builder(model.limits());
  builder.AddRun(0, 0, std::array{7}, precision);
  builder.AddSample(0, &steering, forced_token, filter);
  return RunStep(model, builder).at(0);
}

std::vector<float> Score(Model& model, const std::vector<int32_t>& tokens, int chunk,
                         Precision precision) {
  const int inputs = static_cast<int>(tokens.size()) - 1;
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model.limits());
  std::vector<float> logprobs;
  for (int done = 0; done < inputs; done += chunk) {
    const int length = std::min(chunk, inputs - done);
    builder.AddRun(1, done / chunk, std::array{7});
    builder.AddRun(0, done, std::span(tokens).subspan(done, length), precision);
    for (int i = 0; i < length; ++i) builder.AddSample(i, &scored, tokens[done + i + 1]);
    for (const SampleResult& result : RunStep(model, builder)) logprobs.push_back(result.logprob);
  }
  return logprobs;
}

std::vector<float> ScoreDecoding(Model& model, const std::vector<int32_t>& tokens, int steps) {
  const int inputs = static_cast<int>(tokens.size()) - 1;
  const Steering plain;
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model.limits());
  std::vector<float> logprobs;
  for (int done = 0, step = 0; done < inputs; ++step) {
    // The cut lies inside a page, and leaves the second chunk the longer.
    const int prompt = inputs - steps;
    const int length = done >= prompt ? 1 : step == 0 ? (prompt + 1) * 2 / 5 + 1 : prompt - done;
    builder.AddRun(1, step, std::array{7});
    builder.AddSample(0, &plain, 7);
    builder.AddRun(0, done, std::span(tokens).subspan(done, length));
    for (int i = 0; i < length; ++i) builder.AddSample(i, &scored, tokens[++done]);
    model.Submit(builder.TakePlan());
    for (const SampleResult& result : Require(model.Collect())[1].samples)
      logprobs.push_back(result.logprob);
  }
  return logprobs;
}

std::vector<float> ScoreEnds(Model& model, const std::vector<int32_t>& tokens,
                             std::initializer_list<int> lengths) {
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model.limits());
  for (const int length : lengths) {
    builder.AddRun(length, 0, std::span(tokens).first(length));
    builder.AddSample(length - 1, &scored, tokens[length]);
  }
  std::vector<float> logprobs;
  for (const SampleResult& result : RunStep(model, builder)) logprobs.push_back(result.logprob);
  return logprobs;
}

std::vector<int32_t> Continue(Model& model, const std::vector<int32_t>& prompt, int count,
                              bool ahead) {
  const auto prompt_tokens = static_cast<int32_t>(prompt.size());
  PlanBuilder builder(model.limits());
  builder.AddRun(0, 0, std::span(prompt).first(prompt_tokens - 1));
  RunStep(model, builder);

  const Steering penalized = {{.repetition_penalty = 2, .seed = 5}, prompt_tokens};
  std::vector<int32_t> reply;
  const auto collect = [&] { reply.push_back(CollectSamples(model).at(0).token); };
  for (int i = 0; i < count; ++i) {
    const int32_t token = i == 0 ? prompt.back() : ahead ? PendingToken(0) : reply.back();
    builder.AddRun(0, prompt_tokens - 1 + i, std::array{token});
    builder.AddSample(0, &penalized);
    model.Submit(builder.TakePlan());
    if (!ahead || i > 0) collect();
  }
  if (ahead) collect();
  return reply;
}

std::vector<std::vector<int32_t>> ContinueEveryKind(Model& model, int count, int first,
                                                    bool ahead) {
  std::vector<std::vector<int32_t>> replies(count);
  const std::vector<uint32_t> mask(MaskWords(model.limits().vocabulary), 0xFEFEFEFE);
  const auto collect = [&] {
    const std::vector<SampleResult> results = CollectSamples(model);
    for (int i = 0; i < count; ++i) replies[i].push_back(results.at(i).token);
  };
  PlanBuilder builder(model.limits());
  for (int position = 0; position < 3; ++position) {
    std::vector<Steering> steerings(count);
    for (int i = 0; i < count; ++i) {
      const int number = first + i;
      Steering& steering = steerings[i];
      steering.settings = {.temperature = number / 2 % 4 == 1 ? 0.0F : 1.0F,
                           .top_k = number / 2 % 4 == 2 ? 9 : 0,
                           .seed = static_cast<uint64_t>(number)};
      if (number / 2 % 4 == 0)
        steering.allowed_tokens.assign(kSomeTokens.begin(), kSomeTokens.begin() + 2 + number % 3);
      // In one step only, so that the others can still be replayed whole.
      TokenFilter filter;
      if (position == 1 && steering.allowed_tokens.empty() && number % 3 != 1) filter.mask = mask;
      if (position == 1 && number % 3 == 1) steering.biases = {{41, 3}, {77, 4}};
      const int32_t token = position == 0 ? number : ahead ? PendingToken(i) : replies[i].back();
      builder.AddRun(i, position, std::array{token},
                     number % 2 == 0 ? Precision::kFull : Precision::kCoarse);
      builder.AddSample(0, &steering, kNoToken, filter);
    }
    model.Submit(builder.TakePlan());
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

}  // namespace bitsift::model
