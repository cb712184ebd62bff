#include "server/engine/worker_pool.h"

#include <utility>

namespace bitsift {

WorkerPool::WorkerPool(int threads) {
  threads_.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Next()) task();
    });
  }
}

WorkerPool::~WorkerPool() {
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Post(std::function<void()> task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.push_back(std::move(task));
}

std::function<void()> WorkerPool::Next() {
  const auto has_news = [this] { return closed_ || !tasks_.empty(); };
  const absl::MutexLock lock(&mutex_, absl::Condition(&has_news));
  if (tasks_.empty()) return {};
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace bitsift
