// The parts that need no server. The client itself is tested with the server, and end to end.
#include <chrono>
#include <csignal>
#include <thread>

#include "absl/synchronization/notification.h"
#include "base/system/signal_watcher.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(SignalWatcherTest, CallsBackOnlyForASignal) {
  absl::Notification called;
  {
    const SignalWatcher watcher({SIGUSR1}, [&] { called.Notify(); });
  }
  EXPECT_FALSE(called.HasBeenNotified());
  {
    const SignalWatcher watcher({SIGUSR1}, [&] { called.Notify(); });
    std::raise(SIGUSR1);
  }
  EXPECT_TRUE(called.HasBeenNotified());
}

void SignalTwice() {
  const SignalWatcher watcher({SIGTERM}, [] {});
  std::raise(SIGTERM);
  std::this_thread::sleep_for(std::chrono::milliseconds(150));
  std::raise(SIGTERM);
}

TEST(SignalWatcherDeathTest, ASecondSignalEndsTheProcess) {
  EXPECT_EXIT(SignalTwice(), ::testing::ExitedWithCode(128 + SIGTERM), "");
}

}  // namespace
}  // namespace bitsift
