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
  const ModelOptions options{
      .weights = {.quantize = FormatFrom(model.at("format")), .random = true},
      .kv_type = model.value("kv_int8", false) ? KvType::kInt8 : KvType::kF16,
      .threads = threads,
      .context = model.at("context"),
      .max_batch = model.at("max_batch"),
      .step_tokens = model.at("step_tokens"),
      .kv_cache_bytes = model.value("kv_cache_mb", int64_t{0}) << 20,
      .full_head = model.value("full_head", false)};
  auto backend = gpu == "cpu" ? Require(OpenDevice("cpu", threads)).backend : OpenGpu(gpu);
  model_ = Require(LoadModel(model.at("folder").get<std::string>(), std::move(backend), options));
  load_seconds_ = watch.seconds();
}

StepPlan RandomModel::Plan(const Json& runs, const SampleRequest& sample) {
  const StepLimits& limits = model_->limits();
  StepPlan plan;
  for (const RunCase& run : RunsFrom(runs)) {
    if (run.position + run.length > limits.context)
      throw std::runtime_error("a run ends past the model's context");
    AddRun(run.position, run.length, std::ssize(plan.pages), plan);
    plan.sample_tokens.push_back(std::ssize(plan.tokens) - 1);
    plan.samples.push_back(sample);
  }
  if (std::ssize(plan.tokens) > limits.tokens || std::ssize(plan.runs) > limits.sequences ||
      std::ssize(plan.pages) > limits.pages) {
    throw std::runtime_error(absl::StrFormat(
        "the step has %d tokens, %d sequences and %d pages, but the limits are %d, %d and %d",
        plan.tokens.size(), plan.runs.size(), plan.pages.size(), limits.tokens, limits.sequences,
        limits.pages));
  }
  FillPages(std::ssize(plan.pages));
  return plan;
}

std::vector<std::vector<SampleResult>> RandomModel::Repeat(const StepPlan& plan, int times) {
  std::vector<std::vector<SampleResult>> results;
  model_->Submit(plan);
  for (int i = 1; i <= times; ++i) {
    if (i < times) model_->Submit(plan);
    const std::span<const SampleResult> samples = Require(model_->Collect());
    if (std::ranges::count(samples, kNoToken, &SampleResult::token) > 0)
      throw std::runtime_error("the logits are not finite");
    results.emplace_back(samples.begin(), samples.end());
  }
  return results;
}

void RandomModel::AddRun(int position, int length, int first_page, StepPlan& plan) {
  plan.runs.push_back({position, length});
  for (int i = 0; i < length; ++i)
    plan.tokens.push_back(RandomBits(1, drawn_tokens_++) % model_->limits().vocabulary);
  for (int page = 0; page * kPageTokens < position + length; ++page)
    plan.pages.push_back(first_page + page);
}

void RandomModel::FillPages(int count) {
  const StepLimits& limits = model_->limits();
  const int most = std::min(limits.tokens, limits.context) / kPageTokens;
  if (most == 0) throw std::runtime_error("a step and the context must each hold a page");
  while (filled_pages_ < count) {
    const int pages = std::min(most, count - filled_pages_);
    StepPlan prompt;
    AddRun(0, pages * kPageTokens, filled_pages_, prompt);
    Repeat(prompt, 1);
    filled_pages_ += pages;
  }
}

}  // namespace bitsift::bench
