// Runs take turns over copies of their data, so that a cache cannot hold it.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "tests/bench/workload.h"
#include "tests/kernels/device_data.h"

namespace bitsift {

// Enough for about three times an H100's L2 cache. The smallest cases stop short of that, and are
// limited by latency anyway.
inline int CopiesToRotate(int64_t bytes, double flops) {
  constexpr int64_t kRotatedBytes = 160 << 20;
  constexpr int64_t kMostCopies = 32;
  // Work that takes this many operations for each byte gains nothing from a cache.
  constexpr double kFlopsForAByte = 1000;
  if (flops > kFlopsForAByte * bytes) return 1;
  return std::min(CeilDiv(kRotatedBytes, bytes), kMostCopies);
}

template <typename Problem>
class Rotation final : public Workload {
 public:
  Rotation(Backend& backend, const auto& spec, int copies) : backend_(backend) {
    for (int i = 0; i < copies; ++i) problems_.push_back(std::make_unique<Problem>(backend, spec));
  }

  void Run(int times) override {
    // The list is kept, so that making it is not timed.
    while (std::ssize(ops_) < times)
      ops_.emplace_back(problems_[ops_.size() % problems_.size()]->op());
    backend_.Replay(std::span(ops_).first(times));
  }
  void Finish() override { Require(backend_.Finish()); }

 private:
  Backend& backend_;
  std::vector<Op> ops_;
  std::vector<std::unique_ptr<Problem>> problems_;
};

}  // namespace bitsift
