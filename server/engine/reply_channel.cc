#include "server/engine/reply_channel.h"

#include <utility>

namespace bitsift {
namespace {

// Keeps the capacity, so that the engine's thread does not allocate for each token.
void ClearContents(Output& output) {
  output.text.clear();
  output.token_ids.clear();
  output.logprobs.clear();
}

}  // namespace

void ReplyChannel::Send(Output& part) {
  std::function<void()> wake;
  {
    const std::lock_guard lock(mutex_);
    unread_.text += part.text;
    unread_.token_ids.insert(unread_.token_ids.end(), part.token_ids.begin(), part.token_ids.end());
    unread_.logprobs.insert(unread_.logprobs.end(), part.logprobs.begin(), part.logprobs.end());
    unread_.finished = part.finished;
    unread_.status = part.status;
    unread_.finish_reason = part.finish_reason;
    unread_.usage = part.usage;
    unread_bytes_ = unread_.text.size() + sizeof(int32_t) * unread_.token_ids.size() +
                    sizeof(float) * unread_.logprobs.size();
    wake.swap(wake_);
  }
  ClearContents(part);
  became_ready_.notify_all();
  if (part.finished) became_finished_.notify_all();
  if (wake) wake();
}

void ReplyChannel::OnReady(std::function<void()> wake) {
  {
    const std::lock_guard lock(mutex_);
    if (!ready()) {
      wake_ = std::move(wake);
      return;
    }
  }
  wake();  // It may destroy the channel.
}

Output ReplyChannel::Take() {
  const std::lock_guard lock(mutex_);
  Output output = unread_;
  ClearContents(unread_);
  unread_bytes_ = 0;
  return output;
}

void ReplyChannel::WaitUntilReady() {
  std::unique_lock lock(mutex_);
  became_ready_.wait(lock, [this] { return ready(); });
}

void ReplyChannel::WaitUntilFinished() {
  std::unique_lock lock(mutex_);
  became_finished_.wait(lock, [this] { return unread_.finished; });
}

}  // namespace bitsift
