#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "server/engine/reply/reply.h"

namespace bitsift {

// Several replies with one reader, for a call that runs several requests. Thread-safe. Destroying
// it cancels them.
class ReplyGroup {
 public:
  using Key = int64_t;

  // The key must be new to the group.
  void Add(Key key, Reply reply);

  // As Reply's, for any of them; but `wake` must not use the group on the thread that calls it. The
  // call never comes if the group is empty and stays so.
  void OnReady(std::function<void()> wake);

  // What has come, from the replies that have something. One that has finished leaves the group.
  std::vector<std::pair<Key, Output>> Take();

  // Cancels those that are added later too.
  void Cancel();

  bool empty() const;

 private:
  // Apart, because a reply's last call may come after the group has gone.
  struct Signal {
    std::mutex mutex;  // guards the others
    std::vector<Key> ready;
    std::function<void()> wake;
  };

  void Watch(Key key, Reply& reply);

  const std::shared_ptr<Signal> signal_ = std::make_shared<Signal>();
  mutable std::mutex mutex_;  // guards all below
  std::map<Key, Reply> replies_;
  bool cancelled_ = false;
};

}  // namespace bitsift
