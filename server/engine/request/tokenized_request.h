// A request as the scheduler sees it: checked, in tokens, and with no gaps.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/sharing/account.h"
#include "kernels/quant/codec.h"
#include "kernels/sampling.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// Whose caches a request uses. Tenants share no cached prefix or grammar, so none can tell from
// `cached_tokens`, or from the time that a reply takes, what another has asked. It is a SHA-256
// digest, so that no client can find a salt that leads to another's.
using Tenant = std::array<uint8_t, 32>;

enum class Task {
  kGenerate,
  // Gives the input's tokens, and the log-probability of each after the first. It uses only the
  // request's input, alternatives, weight_bits and deadline.
  kScore,
};

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;  // of the prompt's, those that came from the prefix cache
  int completion_tokens = 0;
  int reasoning_tokens = 0;  // of the completion's
  int draft_tokens = 0;      // guesses that steps have verified
  int accepted_draft_tokens = 0;
};

struct TokenizedRequest {
  Task task = Task::kGenerate;
  std::vector<int32_t> prompt;  // not empty
  int max_tokens = 0;           // 0 for a score. With the prompt, they fit the context.
  model::Steering steering;     // The scheduler sets its prompt_tokens.
  absl::Time deadline = absl::InfiniteFuture();
  Precision precision = Precision::kFull;
  Tenant tenant = {};
  Account account = 0;
  int32_t priority = 0;
  bool uses_prefix_cache = true;
  int alternatives = 0;
  bool scores_prompt = false;  // as a score does, before it generates
};

// The filters that a guided reply would have, if it went on with some guesses. They may be wrong,
// so each is compared with the real one before its sample counts.
class Lookahead {
 public:
  virtual ~Lookahead() = default;

  // As SequenceListener's, and valid until Accept. Nothing if it cannot be had without a wait.
  virtual std::optional<model::TokenFilter> NextFilter() const = 0;

  // The token that is likeliest to spell what must come next. kNoToken if there is a choice of
  // text.
  virtual int32_t ForcedToken() const = 0;

  // The filter must allow the token.
  virtual void Accept(int32_t token) = 0;
};

// Hears what becomes of a request. It must not call the scheduler.
class SequenceListener {
 public:
  virtual ~SequenceListener() = default;

  // Asked before every step. An error ends the request.
  virtual absl::Status CheckWanted() const = 0;

  // The request has left the queue. After a preemption, that happens again.
  virtual void OnAdmitted() {}

  // Whether the next token needs a filter. It may change with the OnToken of any token of the
  // reply, but not with a prompt's scores.
  virtual bool guided() const { return false; }

  // While guided: what its next token may be, once that is known. An empty filter rules nothing
  // out. Valid until OnToken.
  virtual std::optional<model::TokenFilter> NextFilter() const { return std::nullopt; }

  // While NextFilter is known: a lookahead from there. Without one, a guided reply has no drafts.
  virtual std::unique_ptr<Lookahead> LookAhead() const { return nullptr; }

  // Comes before each OnToken of a request that wants them.
  virtual void OnAlternatives(const model::Alternatives& /*alternatives*/) {}

  // The next token of a reply or a score. Returns whether the request should go on.
  virtual bool OnToken(const SampleResult& sample) = 0;

  // The last call that the listener gets.
  virtual void OnEnd(const absl::Status& status, const Usage& usage) = 0;
};

}  // namespace bitsift::engine
