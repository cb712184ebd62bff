#include "server/engine/reply/reply.h"

#include "base/check.h"

namespace bitsift::engine {

void ReplyChannel::Send(Output& part) {
  std::function<void()> wake;
  {
    const MutexLock lock(mutex_);
    DCHECK(!unread_.finished);
    unread_.Append(part);
    unread_bytes_ = unread_.Bytes();
    wake.swap(wake_);
  }
  became_ready_.NotifyAll();
  if (part.finished) became_finished_.NotifyAll();
  if (wake) wake();
}

Reply& Reply::operator=(Reply&& other) noexcept {
  const Reply replaced(std::exchange(channel_, std::move(other.channel_)));
  return *this;
}

Reply::~Reply() {
  if (channel_ != nullptr) Cancel();
}

void Reply::OnReady(std::function<void()> wake) {
  {
    const MutexLock lock(channel_->mutex_);
    DCHECK(!channel_->wake_);
    if (!channel_->ready()) {
      channel_->wake_ = std::move(wake);
      return;
    }
  }
  wake();  // It may destroy this reply.
}

Output Reply::Take() {
  const MutexLock lock(channel_->mutex_);
  // A copy leaves the channel its capacity, so that the engine's thread need not allocate.
  Output output = channel_->unread_;
  channel_->unread_.Clear();
  channel_->unread_bytes_ = 0;
  return output;
}

Output Reply::Wait() {
  {
    const MutexLock lock(channel_->mutex_);
    while (!channel_->ready()) channel_->became_ready_.Wait(channel_->mutex_);
  }
  return Take();
}

Output Reply::WaitUntilFinished() {
  {
    const MutexLock lock(channel_->mutex_);
    while (!channel_->unread_.finished) channel_->became_finished_.Wait(channel_->mutex_);
  }
  return Take();
}

void Reply::Cancel() { channel_->cancelled_.store(true, std::memory_order_relaxed); }

}  // namespace bitsift::engine
