// A back end's scratch memory, whose size is derived from the operations that it must serve.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "kernels/backend.h"

namespace bitsift {

// Names an array by this object's address, so declare it once, as a constant beside the code that
// uses the array. Each array is an allocation of its own, where a memory checker sees an overrun.
struct ScratchName {
  const char* contents;     // for errors
  bool is_counter = false;  // zero before the first operation, and left zero by each
};

template <typename T>
struct ScratchArray : ScratchName {};

// The most that some operations need of each array.
class ScratchSizes {
 public:
  template <typename T>
  void Need(const ScratchArray<T>& array, int64_t count) {
    NeedBytes(array, count * int64_t{sizeof(T)});
  }

  // For an operation that no amount of memory would let the device run.
  void Refuse(const absl::Status& reason) { refusal_.Update(reason); }

  int64_t bytes() const;
  bool Covers(const ScratchSizes& other) const;

 private:
  friend class Scratch;

  struct Entry {
    const ScratchName* name;
    int64_t bytes;
  };

  void NeedBytes(const ScratchName& name, int64_t bytes);
  int64_t BytesOf(const ScratchName& name) const;

  absl::InlinedVector<Entry, 16> entries_;
  absl::Status refusal_;
};

class Scratch {
 public:
  using Allocator = absl::FunctionRef<absl::StatusOr<Buffer>(int64_t bytes)>;

  const ScratchSizes& sizes() const { return sizes_; }

  // Replaces the arrays that are smaller than wanted, or none if an allocation fails. No queued
  // work may be using them. Returns whether an array that already existed has moved.
  absl::StatusOr<bool> Grow(const ScratchSizes& wanted, Allocator allocate);

  // Empty if no operation has needed the array.
  template <typename T>
  std::span<T> operator[](const ScratchArray<T>& array) const {
    const std::span<std::byte> bytes = Find(array);
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  std::vector<std::span<std::byte>> Counters() const;

 private:
  std::span<std::byte> Find(const ScratchName& name) const;

  ScratchSizes sizes_;
  std::vector<Buffer> buffers_;  // in the order of the entries of sizes_
};

}  // namespace bitsift
