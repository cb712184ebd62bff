#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/operations.h"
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
  bool rounds_inputs = false;  // of integer weights, to Limits::input_bits
  // It promises the same bits in any batch, but RescoreOp's are not those of LinearOp.
  bool forbids_rescoring = false;
};

struct MemoryInfo {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
};

// The largest arguments that the operations will be given.
struct Limits {
  int tokens = 0;       // in a batch, or in a linear operation
  int sequences = 0;    // in a batch
  int context = 0;      // positions in a sequence
  int64_t columns = 0;  // of a matrix
  // All the rows of a linear operation's matrices. One with at most `sample_rows` tokens may have
  // `vocabulary` rows instead.
  int64_t rows = 0;
  AttentionShape attention;
  int sample_rows = 0;
  int vocabulary = 0;
  // For mixtures of experts. `columns` covers the experts' inputs and their hidden values too.
  int experts = 0;  // in a layer
  int expert_choices = 0;
  int64_t expert_inputs = 0;
  int64_t expert_size = 0;  // an expert's hidden values
  // The fewest that the inputs of integer weights may be rounded to: 8, or 16 at twice the work.
  int input_bits = 8;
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

  // The same for a stack of one or more matrices, which must agree in format and shape.
  absl::StatusOr<std::unique_ptr<Weights>> Pack(std::span<const QuantMatrix* const> slices,
                                                Residence residence = Residence::kDevice);

  // Gives these layers' experts, which reside on the host and have one shape, a cache of the most
  // recently used ones in at most `bytes` of device memory, and returns how many it holds. Experts
  // operations then fill it on their own, and read from the host what finds no place. A device that
  // shares the host's memory has no use for one, and says FAILED_PRECONDITION.
  virtual absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers,
                                           int64_t bytes) = 0;

  // Allocates the scratch memory that operations within `limits` need, in place of what an earlier
  // call did, and returns its size in bytes. Call it before any operation.
  virtual absl::StatusOr<int64_t> Reserve(const Limits& limits) = 0;

  // The size of one layer's page of keys and values, whose layout is the back end's own.
  virtual int64_t KvPageBytes(const AttentionShape& shape) const = 0;

  // `host` must stay as it is, or unread, until a later fence has been waited for.
  virtual void Upload(void* device, const void* host, int64_t bytes) = 0;
  virtual void Download(void* host, const void* device, int64_t bytes) = 0;

  virtual void RecordTokens(const RecordTokensOp& op) = 0;
  virtual void GatherRows(const GatherRowsOp& op) = 0;
  virtual void Dequantize(const DequantizeOp& op) = 0;  // needs no Reserve
  virtual void Linear(const LinearOp& op) = 0;
  virtual void ChosenRows(const ChosenRowsOp& op) = 0;
  virtual void Rescore(const RescoreOp& op) = 0;
  virtual void Route(const RouteOp& op) = 0;
  virtual void Experts(const ExpertsOp& op) = 0;
  virtual void Attention(const AttentionOp& op) = 0;
  virtual void AddNormed(const AddNormedOp& op) = 0;
  virtual void SoftCap(const SoftCapOp& op) = 0;
  virtual void Shortlist(const ShortlistOp& op) = 0;
  virtual void Mask(const MaskOp& op) = 0;
  virtual void Bias(const BiasOp& op) = 0;
  virtual void Logprobs(const LogprobsOp& op) = 0;
  virtual void Sample(const SampleOp& op) = 0;

  // Queues what `work` queues, which is only operations. A back end may record them, and repeat
  // them later without calling it, so a key must stand for the same operations with the same
  // arguments until the next Reserve. Each key may keep some memory.
  virtual void Repeat(uint64_t /*key*/, absl::FunctionRef<void()> work) { work(); }

  // Marks the end of the work queued so far, and waits for such a mark.
  virtual Fence Mark() = 0;
  virtual absl::Status Wait(Fence fence) = 0;

  absl::Status Finish() { return Wait(Mark()); }

 private:
  // Pack, once it has checked the slices.
  virtual absl::StatusOr<std::unique_ptr<Weights>> PackSlices(
      std::span<const QuantMatrix* const> slices, Residence residence) = 0;
};

}  // namespace bitsift
