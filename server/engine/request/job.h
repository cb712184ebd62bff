// A request as the scheduler sees it: checked, in tokens, and with no gaps.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/quant/codec.h"
#include "kernels/sampling.h"
#include "server/engine/request/request.h"
#include "server/model/run/step.h"

namespace bitsift {

namespace grammar {
struct TokenMask;
}  // namespace grammar

struct Job {
  Task task = Task::kGenerate;
  std::vector<int32_t> prompt;  // not empty
  int max_tokens = 0;           // 0 for a score. With the prompt, they fit the context.
  SamplingSettings settings;
  bool logprobs = false;
  absl::Time deadline = absl::InfiniteFuture();
  Precision precision = Precision::kFull;
  std::vector<int32_t> allowed_tokens;  // as StepPlan::Run has them
  Tenant tenant = {};
  std::vector<LogitBias> biases;  // as StepPlan::Run has them
  int alternatives = 0;
  bool scores_prompt = false;  // as a score does, before it generates
  bool guided = false;         // by its listener's masks
};

// Hears what becomes of a job. It must not call the scheduler.
class JobListener {
 public:
  virtual ~JobListener() = default;

  // Asked before every step. An error ends the job.
  virtual absl::Status CheckWanted() const = 0;

  // For a guided job: what its next token may be, or null until that is known. Valid until OnToken.
  virtual const grammar::TokenMask* NextMask() const { return nullptr; }

  // Comes before each OnToken of a job that wants them.
  virtual void OnAlternatives(const Alternatives& /*alternatives*/) {}

  // The next token of a reply or a score. Returns whether the job should go on.
  virtual bool OnToken(const SampleResult& sample) = 0;

  // The last call that the listener gets.
  virtual void OnEnd(const absl::Status& status, const Usage& usage) = 0;
};

}  // namespace bitsift
