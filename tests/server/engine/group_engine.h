#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "server/engine/engine.h"
#include "server/model/model.h"

namespace bitsift::engine {

// An engine that runs no step until a whole group of requests is in, so that they surely meet.
class GroupEngine final : private model::StepRunner {
 public:
  explicit GroupEngine(model::Model& model, SpeculationOptions speculation = {})
      : model_(model), engine_(*this, nullptr, {.speculation = speculation}) {}

  std::vector<Output> Run(std::span<const Request> requests) {
    std::vector<Reply> replies;
    {
      const std::lock_guard hold(gate_);
      for (const Request& request : requests) replies.push_back(engine_.Submit(request).value());
    }
    std::vector<Output> outputs;
    outputs.reserve(replies.size());
    for (Reply& reply : replies) outputs.push_back(reply.WaitUntilFinished());
    return outputs;
  }

  int64_t preemptions() const { return engine_.stats().preemptions; }

 private:
  const model::StepLimits& limits() const override { return model_.limits(); }
  void Submit(const model::StepPlan& plan) override {
    const std::lock_guard pass(gate_);
    model_.Submit(plan);
  }
  absl::StatusOr<std::span<const model::RunResult>> Collect() override { return model_.Collect(); }
  model::StepRunner* draft_runner() override { return model_.draft_runner(); }

  model::Model& model_;
  std::mutex gate_;
  Engine engine_;
};

}  // namespace bitsift::engine
