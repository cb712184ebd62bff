#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "server/engine/request/request.h"

namespace bitsift {

class ReplyChannel;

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

  // All that has come since the last call, which may be nothing. Once the reply has finished, every
  // call says so.
  Output Take();

  // The same, after blocking until there is something.
  Output Wait();

  // The same, after blocking until the reply has finished.
  Output WaitUntilFinished();

  // Makes the reply finish with CANCELLED within two steps, unless it finishes first. It returns at
  // once, and never calls `wake` itself.
  void Cancel();

 private:
  std::shared_ptr<ReplyChannel> channel_;
};

}  // namespace bitsift
