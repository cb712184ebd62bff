#include "server/engine/reply/reply_channel.h"

#include <utility>

namespace bitsift {

void ReplyChannel::Send(Output& part) {
  std::function<void()> wake;
  {
    const std::lock_guard lock(mutex_);
    unread_.Append(part);
    unread_bytes_ = unread_.Bytes();
    wake.swap(wake_);
  }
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
  unread_.Clear();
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
