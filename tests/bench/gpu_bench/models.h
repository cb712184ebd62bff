#pragma once

#include <memory>
#include <vector>

#include "tests/bench/gpu_bench/kernel_trace.h"
#include "tests/bench/gpu_bench/kinds.h"
#include "tests/bench/gpu_bench/random_model.h"

namespace bitsift::bench {

// The cases that run a whole model. Neighbouring cases share one that they describe alike.
class Models {
 public:
  // Requests through the engine, as `bitsift bench` times them.
  Json MeasureRequests(const Json& spec);
  // One step, over and over, with no engine.
  Json MeasureStep(const Json& spec);
  // For counts: a step on a KV cache that nothing has filled, whose results mean nothing.
  Json RunOneStep(const Json& spec);
  // The start and end of each kernel of a step.
  Json TraceStep(const Json& spec);
  // Whether a step gives the same bits every time.
  Json CheckRepeats(const Json& spec);
  // Whether the logits of some steps on spec["other"] agree with those on spec["gpu"].
  Json CheckAgreement(const Json& spec);

 private:
  RandomModel& Load(const Json& spec);

  std::unique_ptr<KernelTrace> trace_;
  Kept<RandomModel> model_;
  Kept<std::vector<std::vector<float>>> logits_;
};

}  // namespace bitsift::bench
