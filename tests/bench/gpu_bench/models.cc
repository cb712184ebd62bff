#include "tests/bench/gpu_bench/models.h"

#include <algorithm>
#include <bit>
#include <future>

#include "server/eval/benchmark.h"
#include "tests/bench/gpu_bench/measure.h"
#include "tests/bench/gpu_bench/specs.h"
#include "tests/kernels/device_data.h"

namespace bitsift::bench {
namespace {

// It reads the whole head, and its log-probability depends on every logit.
const model::Steering kScored = {.settings = {.temperature = 0}, .wants_logprob = true};

bool SameBits(float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); }

std::vector<std::vector<float>> LogitsOf(RandomModel& random, const Json& steps) {
  std::vector<std::vector<float>> logits;
  for (const Json& runs : steps) {
    const model::StepPlan plan = random.Plan(runs, kScored);
    if (std::ssize(plan.samples) > random.model().logit_rows())
      throw std::runtime_error("a step has more samples than the model keeps logits for");
    // The second time replays a graph, and starts while the first still runs.
    random.Repeat(plan, random.model().limits().asynchronous ? 2 : 1);
    logits.emplace_back(plan.samples.size() * random.model().limits().vocabulary);
    Require(random.model().ReadLogits(logits.back()));
  }
  return logits;
}

}  // namespace

RandomModel& Models::Load(const Json& spec) {
  return model_.Get({spec.at("model"), spec.at("gpu")}, [&] {
    return std::make_unique<RandomModel>(spec.at("model"), spec.at("gpu"));
  });
}

Json Models::MeasureRequests(const Json& spec) {
  RandomModel& random = Load(spec);
  engine::Engine engine(random.model(), /*text=*/nullptr);
  const eval::BenchmarkResult result =
      Require(eval::RunBenchmark(engine, {.prompt_tokens = spec.at("prompt_tokens"),
                                          .new_tokens = spec.at("new_tokens"),
                                          .streams = spec.at("streams"),
                                          .repeat = spec.at("repeat")}));
  return {{"prefill_tokens_per_s", result.prefill.median},
          {"decode_tokens_per_s", result.decode.median},
          {"prefill_runs", result.prefill.runs},
          {"decode_runs", result.decode.runs},
          {"decode_weight_bytes_per_step", result.weight_bytes_per_step},
          {"load_seconds", random.load_seconds()}};
}

Json Models::MeasureStep(const Json& spec) {
  RandomModel& random = Load(spec);
  const model::StepPlan plan = random.Plan(spec.at("runs"), {SamplingFrom(spec.at("sampling"))});
  random.Repeat(plan, 1);
  const int times = spec.at("times");
  const Stopwatch watch;
  random.Repeat(plan, times);
  const double seconds = watch.seconds() / times;
  return {{"step_us", 1e6 * seconds},
          {"tokens_per_s", plan.tokens.size() / seconds},
          {"load_seconds", random.load_seconds()}};
}

Json Models::RunOneStep(const Json& spec) {
  RandomModel& random = Load(spec);
  random.model().Submit(
      random.Plan(spec.at("runs"), {SamplingFrom(spec.at("sampling"))}, /*fills_pages=*/false));
  return {{"runs", Require(random.model().Collect()).size()}};
}

Json Models::TraceStep(const Json& spec) {
  // Before the model, so that CUPTI sees its graphs being made.
  if (trace_ == nullptr) {
    auto started = KernelTrace::Start();
    if (!started.ok()) return {{"skipped", std::string(started.status().message())}};
    trace_ = *std::move(started);
  }
  // Tracing slows a step, and this time says by how much.
  Json result = MeasureStep(spec);
  RandomModel& random = Load(spec);
  const model::StepPlan plan = random.Plan(spec.at("runs"), {SamplingFrom(spec.at("sampling"))});
  trace_->Take();
  random.Repeat(plan, 1);
  result["kernels"] = trace_->Take();
  if (result["kernels"].empty()) result["error"] = "CUPTI recorded no kernel";
  return result;
}

Json Models::CheckRepeats(const Json& spec) {
  RandomModel& random = Load(spec);
  const auto results = random.Repeat(random.Plan(spec.at("runs"), kScored), spec.at("times"));
  const auto differing = std::ranges::count_if(results, [&](const auto& samples) {
    return !std::ranges::equal(samples, results.front(), SameBits, &SampleResult::logprob,
                               &SampleResult::logprob);
  });
  Json result = {{"times", results.size()}, {"differing", differing}};
  if (differing > 0) result["error"] = "the same step gave different results";
  return result;
}

Json Models::CheckAgreement(const Json& spec) {
  // One thread makes a model's random weights, which takes longer than all its steps.
  auto other = std::async(std::launch::async,
                          [&] { return RandomModel(spec.at("model"), spec.at("other")); });
  const auto& actual = logits_.Get({spec.at("model"), spec.at("gpu"), spec.at("steps")}, [&] {
    // Both sides must draw the same tokens, from a new model's first on.
    model_.Clear();
    return std::make_unique<std::vector<std::vector<float>>>(
        LogitsOf(Load(spec), spec.at("steps")));
  });
  RandomModel loaded = other.get();
  const std::vector<std::vector<float>> expected = LogitsOf(loaded, spec.at("steps"));

  const double most_error = spec.at("most_error");
  Json result = {{"worst_error", 0}};
  for (size_t i = 0; i < expected.size(); ++i) {
    const Json& runs = spec.at("steps").at(i);
    const std::vector<double> errors =
        RowErrors(actual[i], expected[i], expected[i].size() / RunsFrom(runs).size());
    const double worst = std::ranges::max(errors);
    const bool same_bits = std::ranges::equal(actual[i], expected[i], SameBits);
    result["steps"].push_back({{"runs", runs},
                               {"same_bits", same_bits},
                               {"median_error", Median(errors)},
                               {"worst_error", worst}});
    result["worst_error"] = std::max(result["worst_error"].get<double>(), worst);
    if (worst > most_error || (most_error == 0 && !same_bits))
      result["error"] = "the logits differ";
  }
  return result;
}

}  // namespace bitsift::bench
