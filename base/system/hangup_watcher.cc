#include "base/system/hangup_watcher.h"

#include <semaphore.h>

#include <csignal>
#include <utility>

namespace bitsift {
namespace {

// Posting a semaphore is one of the few things that a signal handler may do.
sem_t hangups;

}  // namespace

HangupWatcher::HangupWatcher(std::function<void()> on_hangup) {
  sem_init(&hangups, /*pshared=*/0, /*value=*/0);
  thread_ = std::thread([this, on_hangup = std::move(on_hangup)] {
    while (!stopping_) {
      if (sem_wait(&hangups) == 0 && !stopping_) on_hangup();
    }
  });
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { sem_post(&hangups); };
  action.sa_flags = SA_RESTART;
  sigaction(SIGHUP, &action, nullptr);
}

HangupWatcher::~HangupWatcher() {
  std::signal(SIGHUP, SIG_IGN);
  stopping_ = true;
  sem_post(&hangups);
  thread_.join();
}

}  // namespace bitsift
