#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <utility>

#include "base/locks.h"
#include "server/engine/request/request.h"

namespace bitsift::engine {

// What a Reply shares with the engine's thread. The public methods are the engine's end.
class ReplyChannel {
 public:
  // Moves the contents of `part` into the channel, and wakes the reader.
  void Send(Output& part);
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }
  size_t unread_bytes() const { return unread_bytes_.load(std::memory_order_relaxed); }

 private:
  friend class Reply;

  // Text only ever comes with a token, or with the end.
  bool ready() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return unread_.finished || !unread_.token_ids.empty();
  }

  std::atomic<bool> cancelled_ = false;
  std::atomic<size_t> unread_bytes_ = 0;

  Mutex mutex_;
  // Two, so that a reader who wants only the end is not woken by every token.
  CondVar became_ready_;
  CondVar became_finished_;
  Output unread_ ABSL_GUARDED_BY(mutex_);
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
};

// The caller's end of a request. One reader at a time may use it, and any thread may Cancel. It may
// outlive its engine. Destroying it cancels the request.
//
// The engine never waits for a reader: what is not taken piles up here, up to
// EngineOptions::max_unread_bytes.
class Reply {
 public:
  explicit Reply(std::shared_ptr<ReplyChannel> channel) : channel_(std::move(channel)) {}
  Reply(Reply&&) = default;
  Reply& operator=(Reply&& other) noexcept;
  ~Reply();

  // Calls `wake` exactly once, as soon as there is something to take: now if there is, or else on
  // the engine's thread, so it must not block. Every reply finishes, so the call always comes. No
  // lock is held: `wake` may use or destroy the reply. Only one may be outstanding.
  void OnReady(std::function<void()> wake);

  // The output since the last Take, which may be empty. Once the reply has finished, every result
  // has `finished` set.
  Output Take();

  // As Take, after blocking until there is output.
  Output Wait();

  // As Take, after blocking until the reply has finished.
  Output WaitUntilFinished();

  // Makes the reply finish with CANCELLED within two steps, unless it finishes first. It returns at
  // once, and never calls `wake` itself.
  void Cancel();

 private:
  std::shared_ptr<ReplyChannel> channel_;
};

}  // namespace bitsift::engine
