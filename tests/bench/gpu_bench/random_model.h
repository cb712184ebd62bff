#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/json.h"
#include "server/model/model.h"
#include "server/model/run/plan_builder.h"

namespace bitsift::bench {

// A model of random weights, and steps of any shape for it.
class RandomModel {
 public:
  // `model` is {"folder", "format", "context", "max_batch", "step_tokens"}, and optionally
  // "kv_cache_mb", "kv_int8" and "full_head". `gpu` is as OpenGpu takes it, or "cpu".
  RandomModel(const Json& model, const Json& gpu);

  model::Model& model() { return *model_; }
  double load_seconds() const { return load_seconds_; }

  // A step of random tokens that samples after each of its runs, which are as RunsFrom takes them.
  // No two share a page. Pages are filled first, from random prompts, so attention reads true keys
  // and values, and the step gives the same results however often it runs. The plan is valid until
  // the next call.
  model::StepPlan Plan(const Json& runs, const model::Steering& steering, bool fills_pages = true);

  // Runs the step so many times, with the next queued behind each, and gives each one's results.
  std::vector<std::vector<SampleResult>> Repeat(const model::StepPlan& plan, int times);

 private:
  std::vector<int32_t> DrawTokens(int count);
  void FillPages(int count);

  std::unique_ptr<model::Model> model_;
  double load_seconds_ = 0;
  model::Steering steering_;                  // of the last plan
  std::optional<model::PlanBuilder> filler_;  // whose prompts have filled the pages so far
  int filling_prompts_ = 0;
  uint64_t drawn_tokens_ = 0;
};

}  // namespace bitsift::bench
