// What a GPU has beyond a Backend: fast paths that it can do without, and checks of its own
// kernels.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "kernels/backend.h"
#include "kernels/gpu_options.h"

namespace bitsift {

struct FastPath {
  std::string_view name;  // as --cuda-disable takes it
  bool FastPaths::* on;
};

// In the order in which a failed self-check gives them up.
inline constexpr std::array kFastPaths = {
    FastPath{"dependent-launch", &FastPaths::dependent_launch},
    FastPath{"wgmma", &FastPaths::wgmma},
    FastPath{"graphs", &FastPaths::graphs},
    FastPath{"cublaslt", &FastPaths::cublaslt},
};

// Operations are of one kind if the same kernels run them, on matrices of one format and shape.
struct GpuChecks {
  // Pack reads back some rows of the first matrix of each format.
  bool packing = false;
  // The first operation of each kind is compared with a plain kernel, which allocates and waits.
  // A mismatch comes out of Wait as FAILED_PRECONDITION.
  bool operations = false;
  // With `operations`, later operations of a kind are dropped. A step then proves every kernel that
  // it uses for the cost of one layer, and its results mean nothing.
  bool drops_repeats = false;
  // Each operation ends before the next is queued, and no graph is used.
  bool serial = false;
};

class GpuBackend : public Backend {
 public:
  // The fast paths that were asked for, and that this GPU has.
  virtual FastPaths fast_paths() const = 0;

  // Forgets any failure, the graphs and the operations that were checked, and goes on with only
  // these fast paths. Weights and buffers stay. Fails after a fault that has ended the CUDA
  // context, such as an illegal address.
  virtual absl::Status Restart(const FastPaths& paths) = 0;

  virtual void SetChecks(const GpuChecks& checks) = 0;

  // Captures the graph that Replay will launch for these operations, and runs nothing. Returns
  // whether the graph is new.
  virtual bool Capture(std::span<const Op> ops) = 0;
};

// Null unless the back end is a GPU's.
inline GpuBackend* AsGpu(Backend& backend) { return dynamic_cast<GpuBackend*>(&backend); }

}  // namespace bitsift
