#include "base/thread_pool.h"

#include <latch>

#include "tests/testing.h"

namespace bitsift {
namespace {

TEST(ThreadPool, DoesEachItemOnceInRangesThatStartOnAGrain) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int64_t count = 0; count < 300; ++count) {
      const int64_t grain = 1 + count % 7;
      std::vector<int> visits(count);
      pool.ParallelFor(count, grain, [&](int64_t begin, int64_t end, int thread) {
        EXPECT_EQ(begin % grain, 0);
        EXPECT_LT(thread, threads);
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_THAT(visits, testing::Each(1));
    }
  }
}

// Each item waits for the others, so the loop ends only if every worker takes one.
TEST(ThreadPool, WakesWorkersThatFellAsleep) {
  ThreadPool pool(3);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::latch together(3);
    std::vector<int> threads(3);
    pool.ParallelFor(3, 1, [&](int64_t begin, int64_t /*end*/, int thread) {
      threads[begin] = thread;
      together.arrive_and_wait();
    });
    EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2));
  }
}

// The first item waits for the last of its thread's part, which only the other thread can then do.
TEST(ThreadPool, AThreadThatFinishesTakesOverAnothersItems) {
  ThreadPool pool(2);
  std::latch last_is_done(1);
  std::vector<int> threads(16);
  pool.ParallelFor(16, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t i = begin; i < end; ++i) {
      threads[i] = thread;
      if (i == 0) last_is_done.wait();
      if (i == 7) last_is_done.count_down();
    }
  });
  EXPECT_TRUE(threads[0] == 1 || threads[7] == 1);
}

TEST(ThreadPool, CountsMoreItemsThanFit32Bits) {
  constexpr int64_t kCount = int64_t{5} << 32;
  std::atomic<int64_t> done = 0;
  ThreadPool(2).ParallelFor(
      kCount, 1, [&](int64_t begin, int64_t end, int /*thread*/) { done += end - begin; });
  EXPECT_EQ(done, kCount);
}

}  // namespace
}  // namespace bitsift
