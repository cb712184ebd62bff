#pragma once

#include <algorithm>
#include <cstdint>

#include "base/check.h"
#include "base/status.h"
#include "kernels/backend.h"

namespace bitsift::model {

// `array + count`, but null stays null: no array has an address while memory is being planned.
template <typename T>
T* Advanced(T* array, int64_t count) {
  return array == nullptr ? nullptr : array + count;
}

// A bump allocator of device memory, which sizes itself. Until Allocate it hands out null pointers
// and only notes the most that was taken at once, so recording the largest step plans its memory.
template <typename T>
class ScratchArena {
 public:
  T* Take(int64_t count) {
    const int64_t first = taken_;
    taken_ += RoundUp(count, kAlignment / sizeof(T));
    if (!allocated_) {
      capacity_ = std::max(capacity_, taken_);
      return nullptr;
    }
    CHECK(taken_ <= capacity_);
    return As<T>(memory_) + first;
  }

  // Frees all that was taken. Operations run in order, so later ones may overwrite it.
  void Rewind() { taken_ = 0; }

  int64_t bytes() const { return capacity_ * sizeof(T); }

  absl::Status Allocate(Backend& backend) {
    ASSIGN_OR_RETURN(memory_, backend.Allocate(bytes()));
    allocated_ = true;
    Rewind();
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kAlignment = 256;

  Buffer memory_;
  bool allocated_ = false;
  int64_t capacity_ = 0;
  int64_t taken_ = 0;
};

}  // namespace bitsift::model
