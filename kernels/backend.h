#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/ops/ops.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift {

// Memory that a back end allocated, freed with the object. It must not outlive the back end, nor be
// freed while queued work uses it.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

template <typename T>
T* As(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

struct DeviceInfo {
  std::string name;         // as --device takes it: "cpu", "cuda:0", "reference"
  std::string description;  // for people: "AVX2, 8 threads", "NVIDIA H100, sm_90"
  bool shares_host_memory = true;
  bool rounds_inputs = false;  // of integer weights, to LinearOp::input_bits
  // Set if the device promises batch invariance, but RescoreOp gives other bits than LinearOp.
  bool forbids_rescoring = false;
};

struct MemoryInfo {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
};

// Where packed weights live. A GPU can read the host's pinned memory, but slowly.
enum class Residence { kDevice, kHost };

// A point in a back end's queue of work.
using Fence = uint64_t;

// A device, and the operations on it. One thread at a time may use it.
//
// Copies and operations are queued, run in order, and never allocate or wait for the device. They
// report nothing themselves: the first failure comes out of the next Wait, and of all later ones.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual DeviceInfo device() const = 0;
  virtual MemoryInfo memory() const = 0;

  // Uninitialized device memory, aligned to 256 bytes. Fails with RESOURCE_EXHAUSTED.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;

  // Host memory that Upload and Download can use without waiting.
  virtual absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) = 0;

  // Copies a matrix to the device. The argument is not needed afterwards.
  absl::StatusOr<std::unique_ptr<Weights>> Pack(const QuantMatrix& matrix);

  // Copies a stack of one or more matrices, which must agree in format and shape.
  absl::StatusOr<std::unique_ptr<Weights>> Pack(std::span<const QuantMatrix* const> slices,
                                                Residence residence = Residence::kDevice);

  // Gives these layers' experts, which reside on the host and have one shape, a cache of the most
  // recently used ones in at most `bytes` of device memory, and returns how many the cache holds.
  // ExpertsOp then fills the cache, and reads from the host the experts that find no place. A
  // device that shares the host's memory has no use for a cache, and says FAILED_PRECONDITION.
  //
  // Each call adds a cache, which lasts as long as the back end. Pack nothing once cached experts
  // have been freed.
  virtual absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers,
                                           int64_t bytes) = 0;

  // Grows the scratch memory until it serves these operations, and returns its whole size in bytes.
  // It never shrinks, so models can share a device, and a failure leaves it as it was.
  //
  // Only sizes are read: device pointers may be null, and Weights may be shapes alone. Each
  // operation that runs later must be no larger, in every size, than one of its type that was
  // reserved for. Its formats, precision, input bits and KV type are free.
  virtual absl::StatusOr<int64_t> Reserve(std::span<const Op> largest) = 0;

  // What Reserve would return now. It allocates nothing.
  virtual int64_t ScratchBytes(std::span<const Op> largest) const = 0;

  // The size of one layer's page of keys and values, or of latents, whose layout is the back end's
  // own. A multiple of 16.
  virtual int64_t KvPageBytes(const AttentionShape& shape) const = 0;
  virtual int64_t LatentPageBytes(const LatentShape& shape) const = 0;

  // `host` must stay as it is, or unread, until a later fence has been waited for.
  virtual void Upload(void* device, const void* host, int64_t bytes) = 0;
  virtual void Download(void* host, const void* device, int64_t bytes) = 0;

  virtual void Run(const Op& op) = 0;

  // Runs the operations in order. A GPU may fuse neighbours.
  virtual void RunAll(std::span<const Op> ops) {
    for (const Op& op : ops) Run(op);
  }

  // The same for a list that is likely to come again. A GPU keeps a graph, and some memory, for
  // each distinct list, and finds the graph by comparing the operations.
  virtual void Replay(std::span<const Op> ops) { RunAll(ops); }

  // The operation that the installed library offers by name.
  void Dequantize(const DequantizeOp& op) { Run(op); }

  // Mark gives the end of the work queued so far, and Wait returns once that work is done.
  virtual Fence Mark() = 0;
  virtual absl::Status Wait(Fence fence) = 0;

  absl::Status Finish() { return Wait(Mark()); }

 private:
  // Pack, once it has checked the slices.
  virtual absl::StatusOr<std::unique_ptr<Weights>> PackSlices(
      std::span<const QuantMatrix* const> slices, Residence residence) = 0;
};

}  // namespace bitsift
