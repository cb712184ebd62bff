#include <sys/resource.h>

#include <atomic>
#include <future>
#include <latch>
#include <random>
#include <vector>

#include "base/sharing/fair_limit.h"
#include "base/sharing/fair_pool.h"
#include "base/sharing/interruption.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(FairLimitTest, OneAccountMayFillItAndOthersStillGetTheirShare) {
  FairLimit limit(12, /*reserve=*/8);
  EXPECT_TRUE(limit.HasRoom(1, 12));
  EXPECT_FALSE(limit.HasRoom(1, 13));
  limit.Add(1, 12);
  EXPECT_FALSE(limit.HasRoom(1, 1));
  EXPECT_TRUE(limit.HasRoom(2, 6));
  EXPECT_FALSE(limit.HasRoom(2, 7));
  limit.Add(2, 6);
  EXPECT_TRUE(limit.HasRoom(3, 2));
  EXPECT_FALSE(limit.HasRoom(3, 3));  // within its share, but past the reserve
  limit.Add(1, -12);
  EXPECT_TRUE(limit.HasRoom(2, 6));
  EXPECT_EQ(limit.used(), 6);
}

TEST(FairPoolTest, AnAccountThatBlocksItsThreadsHoldsUpNoOther) {
  std::latch release(1);
  std::atomic<int> started = 0;
  {
    FairPool pool({.threads_per_account = 2});
    for (int i = 0; i < 50; ++i) {
      pool.Post(1, [&] {
        ++started;
        release.wait();
      });
    }
    std::promise<int> beside;
    pool.Post(2, [&] { beside.set_value(started); });
    EXPECT_LE(beside.get_future().get(), 2);
    release.count_down();
  }
  EXPECT_EQ(started, 50);
}

TEST(FairPoolTest, AnAccountsTasksStartInOrder) {
  std::vector<int> order;
  {
    FairPool pool({.slow_task = std::chrono::hours(1)});
    for (int i = 0; i < 500; ++i) pool.Post(7, [&order, i] { order.push_back(i); });
  }
  EXPECT_EQ(order.size(), 500);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(FairPoolTest, WorkAfterASlowTaskYieldsTheProcessor) {
  const int normal = getpriority(PRIO_PROCESS, 0);
  if (normal == 19) GTEST_SKIP() << "there is no lower priority";
  std::vector<int> niceness(3);
  const auto note = [&niceness](int i) { niceness[i] = getpriority(PRIO_PROCESS, 0); };
  {
    FairPool pool({});
    pool.Post(1, [&] {
      note(0);
      const std::clock_t start = std::clock();
      while (std::clock() - start < CLOCKS_PER_SEC / 5) continue;
    });
    pool.Post(1, [&] { note(1); });
    pool.Post(2, [&] { note(2); });
  }
  EXPECT_THAT(niceness, testing::ElementsAre(normal, testing::Gt(normal), normal));
}

TEST(FairPoolTest, NoTaskIsLostAsAccountsChangeLanes) {
  std::atomic<int> done = 0;
  FairPool pool({.slow_task = std::chrono::microseconds(20)});
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::latch finished(8);
    for (int i = 0; i < 8; ++i) {
      pool.Post(random() % 3, [&, busy = std::chrono::microseconds(random() % 60)] {
        const auto end = std::chrono::steady_clock::now() + busy;
        while (std::chrono::steady_clock::now() < end) continue;
        ++done;
        finished.count_down();
      });
    }
    finished.wait();
  }
  EXPECT_EQ(done, 2400);
}

TEST(InterruptionTest, BelongsToItsThreadAndScope) {
  {
    const InterruptionScope scope([] { return true; });
    EXPECT_TRUE(Interrupted());
    EXPECT_FALSE(std::async(std::launch::async, Interrupted).get());
  }
  EXPECT_FALSE(Interrupted());
}

}  // namespace
}  // namespace bitsift
