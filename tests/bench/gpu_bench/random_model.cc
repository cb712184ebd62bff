#include "tests/bench/gpu_bench/random_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/devices.h"
#include "kernels/random.h"
#include "tests/bench/gpu_bench/measure.h"
#include "tests/bench/gpu_bench/specs.h"
#include "tests/kernels/device_data.h"

namespace bitsift::bench {

RandomModel::RandomModel(const Json& model, const Json& gpu) {
  const Stopwatch watch;
  const int threads = DefaultThreadCount();
  const model::ModelOptions options{
      .weights = {.quantize = FormatFrom(model.at("format")), .random = true},
      .kv_type = model.value("kv_int8", false) ? KvType::kInt8 : KvType::kF16,
      .threads = threads,
      .context = model.at("context"),
      .max_batch = model.at("max_batch"),
      .step_tokens = model.at("step_tokens"),
      .kv_cache_bytes = model.value("kv_cache_mb", int64_t{0}) << 20,
      .full_head = model.value("full_head", false),
      .self_check = model.value("self_check", true)};
  auto backend = gpu == "cpu" ? Require(OpenDevice("cpu", threads)).backend : OpenGpu(gpu);
  model_ =
      Require(model::LoadModel(model.at("folder").get<std::string>(), std::move(backend), options));
  load_seconds_ = watch.seconds();
}

model::StepPlan RandomModel::Plan(const Json& runs, const model::Steering& steering,
                                  bool fills_pages) {
  const model::StepLimits& limits = model_->limits();
  steering_ = steering;
  model::PlanBuilder builder(limits);
  int sequence = 0;
  for (const RunCase& run : RunsFrom(runs)) {
    if (run.position + run.length > limits.context)
      throw std::runtime_error("a run ends past the model's context");
    if (run.length > builder.MostTokens(sequence, run.position))
      throw std::runtime_error(
          absl::StrFormat("the step has more pages than the limits, which are %d", limits.pages));
    builder.AddRun(sequence++, run.position, DrawTokens(run.length));
    builder.AddSample(run.length - 1, &steering_);
  }
  model::StepPlan plan = builder.TakePlan();
  if (std::ssize(plan.tokens) > limits.tokens || std::ssize(plan.runs) > limits.sequences) {
    throw std::runtime_error(
        absl::StrFormat("the step has %d tokens and %d sequences, but the limits are %d and %d",
                        plan.tokens.size(), plan.runs.size(), limits.tokens, limits.sequences));
  }
  if (fills_pages) FillPages(builder.touched_pages());
  return plan;
}

std::vector<std::vector<SampleResult>> RandomModel::Repeat(const model::StepPlan& plan, int times) {
  std::vector<std::vector<SampleResult>> results;
  model_->Submit(plan);
  for (int i = 1; i <= times; ++i) {
    if (i < times) model_->Submit(plan);
    std::vector<SampleResult>& samples = results.emplace_back();
    for (const model::RunResult& run : Require(model_->Collect()))
      samples.insert(samples.end(), run.samples.begin(), run.samples.end());
    if (std::ranges::count(samples, kNoToken, &SampleResult::token) > 0)
      throw std::runtime_error("the logits are not finite");
  }
  return results;
}

std::vector<int32_t> RandomModel::DrawTokens(int count) {
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens)
    token = static_cast<int32_t>(RandomBits(1, drawn_tokens_++) % model_->limits().vocabulary);
  return tokens;
}

void RandomModel::FillPages(int count) {
  // Builders hand out the lowest ids first, so these prompts fill the pages of any other plan.
  const model::StepLimits& limits = model_->limits();
  const int most = std::min(limits.tokens, limits.context) / kPageTokens;
  if (most == 0) throw std::runtime_error("a step and the context must each hold a page");
  if (!filler_) filler_.emplace(limits);
  while (filler_->touched_pages() < count) {
    const int wanted = std::min(most, count - filler_->touched_pages()) * kPageTokens;
    const int tokens = std::min(wanted, filler_->MostTokens(filling_prompts_, 0));
    if (tokens == 0) throw std::runtime_error("the KV cache is too small to fill the step's pages");
    filler_->AddRun(filling_prompts_++, 0, DrawTokens(tokens));
    Repeat(filler_->TakePlan(), 1);
  }
}

}  // namespace bitsift::bench
