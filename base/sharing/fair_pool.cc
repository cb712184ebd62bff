#include "base/sharing/fair_pool.h"

#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <tuple>
#include <utility>

namespace bitsift {
namespace {

// About a tenth of a core that another thread wants.
constexpr int kSlowNiceness = 10;
// So long tasks take about a fifth of a core at the normal priority.
constexpr int kDebtPerTaskTime = 5;
constexpr std::chrono::nanoseconds kLongestDebt = std::chrono::seconds(1);

std::chrono::nanoseconds TimeOfThisThread() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

FairPool::FairPool(const Options& options) : options_(options) {
  for (const Lane lane : {kQuick, kSlow}) {
    if (lane == kQuick && options.slow_task.count() == 0) continue;
    for (int i = 0; i <= options.threads_per_account; ++i)
      threads_.emplace_back(&FairPool::Work, this, lane);
  }
}

FairPool::~FairPool() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
    WakeLanes();
  }
  for (std::thread& thread : threads_) thread.join();
}

void FairPool::Post(Account account, std::function<void()> task) {
  const MutexLock lock(mutex_);
  const auto [entry, is_new] = places_.try_emplace(account);
  if (is_new) entry->second = queues_.insert(queues_.end(), {.account = account});
  entry->second->tasks.push_back(std::move(task));
  ++waiting_;
  WakeLanes();
}

void FairPool::Work(Lane lane) {
  // On Linux this changes only the calling thread.
  if (lane == kSlow) std::ignore = nice(kSlowNiceness);
  const MutexLock lock(mutex_);
  while (!closed_ || waiting_ > 0) {
    const auto queue = FindNext(lane);
    if (queue == queues_.end()) {
      WakeLanes();  // The task that woke this thread may have changed lanes since.
      has_work_[lane].Wait(mutex_);
      continue;
    }
    std::function<void()> task = std::move(queue->tasks.front());
    queue->tasks.pop_front();
    --waiting_;
    ++queue->running[lane];
    queues_.splice(queues_.end(), queues_, queue);
    WakeLanes();

    mutex_.Unlock();
    const std::chrono::nanoseconds start = TimeOfThisThread();
    std::exchange(task, nullptr)();
    const std::chrono::nanoseconds took = TimeOfThisThread() - start;
    mutex_.Lock();

    --queue->running[lane];
    if (took > options_.slow_task / 10) {
      const Clock::time_point now = Clock::now();
      const std::chrono::nanoseconds debt = kDebtPerTaskTime * took;
      queue->in_debt_until =
          std::min(std::max(queue->in_debt_until, now) + debt, now + std::max(debt, kLongestDebt));
    }
    WakeLanes();
  }
}

FairPool::Lane FairPool::LaneOf(const Queue& queue, Clock::time_point now) const {
  const bool is_slow = queue.in_debt_until > now + kDebtPerTaskTime * options_.slow_task;
  return is_slow || options_.slow_task.count() == 0 ? kSlow : kQuick;
}

FairPool::Place FairPool::FindNext(Lane lane) {
  const Clock::time_point now = Clock::now();
  for (auto queue = queues_.begin(); queue != queues_.end();) {
    if (queue->idle() && now >= queue->in_debt_until) {
      places_.erase(queue->account);
      queue = queues_.erase(queue);
    } else if (!queue->tasks.empty() && LaneOf(*queue, now) == lane &&
               queue->running[lane] < options_.threads_per_account) {
      return queue;
    } else {
      ++queue;
    }
  }
  return queues_.end();
}

void FairPool::WakeLanes() {
  // A queue leaves the slow lane as time passes, so that lane is asked first.
  for (const Lane lane : {kSlow, kQuick}) {
    if (closed_ && waiting_ == 0) {
      has_work_[lane].NotifyAll();
    } else if (waiting_ > 0 && FindNext(lane) != queues_.end()) {
      has_work_[lane].NotifyOne();
    }
  }
}

}  // namespace bitsift
