// A request as the scheduler sees it: checked, in tokens, and with no gaps.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/quant/codec.h"
#include "kernels/sampling.h"
#include "server/engine/request.h"

namespace bitsift {

struct Job {
  Task task = Task::kGenerate;
  std::vector<int32_t> prompt;  // not empty
  int max_tokens = 0;           // 0 for a score. With the prompt, they fit the context.
  SamplingSettings settings;
  bool logprobs = false;
  absl::Time deadline = absl::InfiniteFuture();
  Precision precision = Precision::kFull;
  std::vector<int32_t> allowed_tokens;  // as StepPlan::Run has them
  int32_t tenant = 0;
};

// Hears what becomes of a job. It must not call the scheduler.
class JobListener {
 public:
  virtual ~JobListener() = default;

  // Asked before every step. An error ends the job.
  virtual absl::Status CheckWanted() const = 0;

  // The next token of a reply or a score. Returns whether the job should go on.
  virtual bool OnToken(const SampleResult& sample) = 0;

  // The last call that the listener gets.
  virtual void OnEnd(const absl::Status& status, const Usage& usage) = 0;
};

}  // namespace bitsift
