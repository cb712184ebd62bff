// The kinds of case that gpu_bench runs. Each takes a JSON object and gives one, and throws if it
// cannot. A result has "error" if it is wrong, and "skipped" if this machine cannot measure it.
// gpu_check/cases.py writes the cases.
#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kernels/backend.h"

namespace bitsift::bench {

// What a GPU can do at best: ceilings.cc.
Json DescribeDevice(const Json& spec);
Json MeasureRead(const Json& spec);
Json MeasureLatency(const Json& spec);
Json MeasureLaunch(const Json& spec);
Json MeasureSynchronization(const Json& spec);

// One operation: operations.cc.
Json MeasureCublas(const Json& spec);
Json MeasureAttention(const Json& spec);
Json MeasureExperts(const Json& spec);
Json MeasureSample(const Json& spec);
Json MeasureDequantize(const Json& spec);

// Holds what is slow to make, for as long as the cases that follow ask for the same.
template <typename T>
class Kept {
 public:
  T& Get(const Json& key, const std::function<std::unique_ptr<T>()>& make) {
    if (value_ == nullptr || key != key_) {
      Clear();
      value_ = make();
      key_ = key;
    }
    return *value_;
  }

  void Clear() { value_.reset(); }

 private:
  Json key_;
  std::unique_ptr<T> value_;
};

}  // namespace bitsift::bench
