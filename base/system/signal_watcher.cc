#include "base/system/signal_watcher.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

namespace bitsift {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::time_point kNever = Clock::time_point::min();
// `timeout` and some wrapper scripts deliver one request to stop twice: to us, and to our group.
constexpr std::chrono::milliseconds kEchoTime(100);

// Posting a semaphore is one of the few things that a signal handler may do.
sem_t wake;
std::atomic<Clock::time_point> first_arrival;
static_assert(decltype(first_arrival)::is_always_lock_free);

void HandleSignal(int signal) {
  const Clock::time_point now = Clock::now();
  Clock::time_point first = kNever;
  if (first_arrival.compare_exchange_strong(first, now)) {
    sem_post(&wake);
  } else if (now - first > kEchoTime) {
    _exit(128 + signal);
  }
}

}  // namespace

SignalWatcher::SignalWatcher(std::initializer_list<int> signals, std::function<void()> on_signal) {
  sem_init(&wake, /*pshared=*/0, /*value=*/0);
  first_arrival = kNever;
  thread_ = std::thread([on_signal = std::move(on_signal)] {
    // The wait fails when the signal lands on this very thread.
    while (sem_wait(&wake) != 0) continue;
    if (first_arrival.load() != kNever) on_signal();
  });
  struct sigaction action = {};
  action.sa_handler = HandleSignal;
  action.sa_flags = SA_RESTART;
  for (const int signal : signals) {
    struct sigaction previous = {};
    sigaction(signal, &action, &previous);
    previous_actions_.emplace_back(signal, previous);
  }
}

SignalWatcher::~SignalWatcher() {
  for (const auto& [signal, action] : previous_actions_) sigaction(signal, &action, nullptr);
  sem_post(&wake);
  thread_.join();
}

}  // namespace bitsift
