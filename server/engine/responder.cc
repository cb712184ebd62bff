#include "server/engine/responder.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace bitsift {

static_assert(Request::kMaxStopStrings * Request::kMaxStopStringBytes <= TextStream::kMaxStopBytes);

absl::StatusOr<std::unique_ptr<Responder>> Responder::Create(const Request& request, const Job& job,
                                                             const Options& options) {
  const ModelText* text = options.text;
  auto responder = std::make_unique<Responder>();
  responder->options_ = options;
  responder->scoring_ = job.task == Task::kScore;
  responder->logprobs_ = job.logprobs || responder->scoring_;
  if (responder->scoring_) {
    responder->unsent_.token_ids = job.prompt;
  } else if (text != nullptr) {
    if (!request.ignore_eos) responder->eos_ids_ = text->defaults().eos_ids;
    ASSIGN_OR_RETURN(
        responder->stream_,
        TextStream::Create(text->tokenizer(), {.prompt = job.prompt, .stop = request.stop}));
  }
  return responder;
}

absl::Status Responder::CheckWanted() const {
  if (channel_->cancelled()) return absl::CancelledError("the request was cancelled");
  if (channel_->unread_bytes() <= options_.max_unread_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the reply is read too slowly: over %d KiB of it were waiting (see --max-unread-kb)",
      options_.max_unread_bytes >> 10));
}

bool Responder::OnToken(const SampleResult& sample) {
  if (logprobs_) unsent_.logprobs.push_back(sample.logprob);
  if (scoring_) return true;
  unsent_.token_ids.push_back(sample.token);
  ++uncounted_tokens_;
  if (std::ranges::binary_search(eos_ids_, sample.token)) {
    stopped_ = true;
  } else if (stream_) {
    Append(stream_->Push(sample.token));
  }
  return !stopped_;
}

void Responder::OnEnd(const absl::Status& status, const Usage& usage) {
  // After an error, what is held back may yet be half a character, or the start of a stop string.
  if (stream_ && status.ok()) Append(stream_->Flush());
  unsent_.finished = true;
  unsent_.status = status;
  unsent_.finish_reason = stopped_ || scoring_ ? FinishReason::kStop : FinishReason::kLength;
  unsent_.usage = usage;
}

void Responder::Count(absl::Time now, ReplyStats& stats) {
  if (uncounted_tokens_ > 0) {
    stats.completion_tokens += std::exchange(uncounted_tokens_, 0);
    (last_token_ ? stats.between_tokens : stats.first_token)
        .Add(now - last_token_.value_or(options_.arrival));
    last_token_ = now;
  }
  if (!finished()) return;
  stats.prompt_tokens += unsent_.usage.prompt_tokens;
  stats.cached_tokens += unsent_.usage.cached_tokens;
  if (unsent_.status.ok()) stats.whole_request.Add(now - options_.arrival);
}

void Responder::Send(absl::Time now) {
  const bool due = !scoring_ && !unsent_.token_ids.empty() && now >= next_send_;
  if (!due && !finished()) return;
  channel_->Send(unsent_);
  next_send_ = now + options_.send_interval;
}

void Responder::Append(const TextStream::Chunk& chunk) {
  unsent_.text += chunk.text;
  stopped_ = stopped_ || chunk.stopped;
}

}  // namespace bitsift
