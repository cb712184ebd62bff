#include "server/engine/reply/reply.h"

#include "server/engine/reply/reply_channel.h"

namespace bitsift {

Reply& Reply::operator=(Reply&& other) noexcept {
  const Reply replaced(std::exchange(channel_, std::move(other.channel_)));
  return *this;
}

Reply::~Reply() {
  if (channel_ != nullptr) Cancel();
}

void Reply::OnReady(std::function<void()> wake) { channel_->OnReady(std::move(wake)); }

Output Reply::Take() { return channel_->Take(); }

Output Reply::Wait() {
  channel_->WaitUntilReady();
  return Take();
}

Output Reply::WaitUntilFinished() {
  channel_->WaitUntilFinished();
  return Take();
}

void Reply::Cancel() { channel_->Cancel(); }

}  // namespace bitsift
