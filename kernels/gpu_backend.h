// What a GPU has beyond a Backend: fast paths that it can do without, and checks of its own
// kernels.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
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
  // it uses for the cost of one layer, and its results mean nothing. RunAll then checks its
  // fusions too.
  bool drops_repeats = false;
  // With `drops_repeats`, the kernel of each shape and batch is first chosen by timing, within
  // GpuOptions::tune_seconds.
  bool tunes = false;
  // Each operation ends before the next is queued, and no graph is used.
  bool serial = false;
};

// How the kernel of one shape and batch was chosen.
struct Tuning {
  struct Candidate {
    std::string name;
    std::optional<absl::Duration> time;  // unless the choice was on file, or time had run out
    absl::Status failure;                // only those that would have been chosen are checked
  };

  std::string name;
  std::vector<Candidate> candidates;  // the built-in choice first
  std::string chosen;                 // empty if all failed
  bool is_postponed = false;          // to the next start, as time ran out
};

struct TuningReport {
  std::vector<Tuning> tunings;
  absl::Status saving;  // of the file of choices
};

class GpuBackend : public Backend {
 public:
  // The fast paths that were asked for, and that this GPU has.
  virtual FastPaths fast_paths() const = 0;

  // Forgets any failure, the graphs and the operations that were checked, and goes on with only
  // these fast paths, and if they are others, with the built-in kernels. Weights and buffers stay.
  // Fails after a fault that has ended the CUDA context, such as an illegal address.
  virtual absl::Status Restart(const FastPaths& paths) = 0;

  virtual void SetChecks(const GpuChecks& checks) = 0;

  // Saves the choices that were made under GpuChecks::tunes since the last call, and returns them.
  virtual TuningReport FinishTuning() = 0;

  // Captures the graph that Replay will launch for these operations, and runs nothing. Returns
  // whether the graph is new.
  virtual bool Capture(std::span<const Op> ops) = 0;
};

// Null unless the back end is a GPU's.
inline GpuBackend* AsGpu(Backend& backend) { return dynamic_cast<GpuBackend*>(&backend); }

}  // namespace bitsift
