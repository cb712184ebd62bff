#include "server/engine/responder.h"

#include <algorithm>

#include "base/status.h"

namespace bitsift {

static_assert(Request::kMaxStopStrings * Request::kMaxStopStringBytes <= TextStream::kMaxStopBytes);

absl::StatusOr<std::unique_ptr<Responder>> Responder::Create(const Request& request, const Job& job,
                                                             const ModelText* text) {
  auto responder = std::make_unique<Responder>();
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

bool Responder::OnToken(const SampleResult& sample) {
  if (logprobs_) unsent_.logprobs.push_back(sample.logprob);
  if (scoring_) return true;
  unsent_.token_ids.push_back(sample.token);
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

void Responder::Send() {
  if (finished() || (!scoring_ && !unsent_.token_ids.empty())) channel_->Send(unsent_);
}

void Responder::Append(const TextStream::Chunk& chunk) {
  unsent_.text += chunk.text;
  stopped_ = stopped_ || chunk.stopped;
}

}  // namespace bitsift
