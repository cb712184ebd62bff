#include "server/engine/reply/reply_group.h"

namespace bitsift {

void ReplyGroup::Add(Key key, Reply reply) {
  const std::lock_guard lock(mutex_);
  if (cancelled_) reply.Cancel();
  Watch(key, replies_.emplace(key, std::move(reply)).first->second);
}

void ReplyGroup::Watch(Key key, Reply& reply) {
  reply.OnReady([key, signal = signal_] {
    std::unique_lock lock(signal->mutex);
    signal->ready.push_back(key);
    const std::function<void()> wake = std::exchange(signal->wake, nullptr);
    lock.unlock();
    if (wake) wake();
  });
}

void ReplyGroup::OnReady(std::function<void()> wake) {
  {
    const std::lock_guard lock(signal_->mutex);
    if (signal_->ready.empty()) {
      signal_->wake = std::move(wake);
      return;
    }
  }
  wake();
}

std::vector<std::pair<ReplyGroup::Key, Output>> ReplyGroup::Take() {
  std::vector<Key> ready;
  {
    const std::lock_guard lock(signal_->mutex);
    ready.swap(signal_->ready);
  }
  std::vector<std::pair<Key, Output>> outputs;
  const std::lock_guard lock(mutex_);
  for (const Key key : ready) {
    Reply& reply = replies_.at(key);
    if (outputs.emplace_back(key, reply.Take()).second.finished) {
      replies_.erase(key);
    } else {
      Watch(key, reply);
    }
  }
  return outputs;
}

void ReplyGroup::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  for (auto& [key, reply] : replies_) reply.Cancel();
}

bool ReplyGroup::empty() const {
  const std::lock_guard lock(mutex_);
  return replies_.empty();
}

}  // namespace bitsift
