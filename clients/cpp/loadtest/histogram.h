#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>

namespace bitsift {

// Times in milliseconds, in memory that does not grow with the length of a run.
class Histogram {
 public:
  // A percentile is a value that was added, and at most this share above the exact one.
  static constexpr double kPrecision = 0.001;

  void Add(double value, int64_t times = 1) {
    constexpr double kLeast = 1e-6;
    Bucket& bucket =
        buckets_[std::lround(std::log(std::max(value, kLeast)) / std::log1p(kPrecision))];
    bucket.count += times;
    bucket.largest = std::max(bucket.largest, value);
    count_ += times;
    sum_ += value * times;
  }

  int64_t count() const { return count_; }

  // These three are 0 while it is empty.
  double Mean() const { return count_ == 0 ? 0 : sum_ / count_; }
  double Max() const { return Percentile(100); }
  // The least value that `percent` of all do not exceed.
  double Percentile(int percent) const {
    int64_t seen = 0;
    for (const auto& [index, bucket] : buckets_) {
      seen += bucket.count;
      if (seen * 100 >= count_ * percent) return bucket.largest;
    }
    return 0;
  }

 private:
  struct Bucket {
    int64_t count = 0;
    double largest = 0;
  };

  std::map<int64_t, Bucket> buckets_;
  int64_t count_ = 0;
  double sum_ = 0;
};

}  // namespace bitsift
