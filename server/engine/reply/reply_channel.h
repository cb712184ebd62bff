#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "server/engine/request/request.h"

namespace bitsift {

// What the engine's thread and a Reply share. Reply's methods say what these do.
class ReplyChannel {
 public:
  // The engine's end: moves what `part` holds into the channel, and wakes the reader.
  void Send(Output& part);
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }
  size_t unread_bytes() const { return unread_bytes_.load(std::memory_order_relaxed); }

  // The reader's end.
  void OnReady(std::function<void()> wake);
  Output Take();
  void WaitUntilReady();
  void WaitUntilFinished();
  void Cancel() { cancelled_.store(true, std::memory_order_relaxed); }

 private:
  // Text only ever comes with a token, or with the end.
  bool ready() const { return unread_.finished || !unread_.token_ids.empty(); }

  std::atomic<bool> cancelled_ = false;
  std::atomic<size_t> unread_bytes_ = 0;

  std::mutex mutex_;  // guards all below
  // Two, so that a reader who wants only the end is not woken by every token.
  std::condition_variable became_ready_;
  std::condition_variable became_finished_;
  Output unread_;
  std::function<void()> wake_;
};

}  // namespace bitsift
