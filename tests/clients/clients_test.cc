// The parts that need no server. The client itself is tested with the server, and end to end.
#include <chrono>
#include <csignal>
#include <string_view>
#include <thread>

#include "absl/synchronization/notification.h"
#include "clients/cpp/signal_watcher.h"
#include "clients/cpp/utf8.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(CheckUtf8Test, NamesTheLineAndTheByte) {
  EXPECT_OK(CheckUtf8("it", ""));
  EXPECT_OK(CheckUtf8("it", "Größe\n大小 🦩"));
  EXPECT_THAT(CheckUtf8("it", "é\n\ncaf\xE9"), IsError(kInvalid, "line 3 has the byte 0xE9"));
  EXPECT_THAT(CheckUtf8("it", "\xED\xA0\x80"), IsError(kInvalid, "0xED"));  // a surrogate
  EXPECT_THAT(CheckUtf8("it", std::string_view("H\0i\0", 4)), IsError(kInvalid, "UTF-16"));
}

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
