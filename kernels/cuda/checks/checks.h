// Runs an operation on the GPU, and compares its results with those of a plain kernel or of the
// reference back end. Each check waits for the device, and a mismatch is FAILED_PRECONDITION.
#pragma once

#include <span>
#include <string>

#include "kernels/cuda/runtime/fusion.h"

namespace bitsift::gpu {

// The back end under test, which must run the operations that it is given unchecked.
struct DeviceUnderTest {
  Backend& backend;
  const Queue& queue;
  const Device* device = nullptr;  // only KindOf needs it, for the kernels of GEMMs
};

// Operations of one kind, in the sense of GpuChecks, have the same text. It names them in errors.
std::string KindOf(const DeviceUnderTest& subject, const LinearOp& op);
std::string KindOf(const DeviceUnderTest& subject, const ChosenRowsOp& op);
std::string KindOf(const DeviceUnderTest& subject, const RescoreOp& op);
std::string KindOf(const DeviceUnderTest& subject, const ExpertsOp& op);
std::string KindOf(const DeviceUnderTest& subject, const AttentionOp& op);
std::string KindOf(const DeviceUnderTest& subject, const LatentAttentionOp& op);
std::string KindOf(const DeviceUnderTest& subject, const RouteOp& op);
std::string KindOf(const DeviceUnderTest& subject, const AddNormedOp& op);
std::string KindOf(const DeviceUnderTest& subject, const CausalConvOp& op);
std::string KindOf(const DeviceUnderTest& subject, const RecurrenceOp& op);
std::string KindOf(const DeviceUnderTest& subject, const GateOp& op);
std::string KindOf(const DeviceUnderTest& subject, const GatedNormOp& op);

absl::Status RunChecked(const DeviceUnderTest& subject, const LinearOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const ChosenRowsOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const RescoreOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const ExpertsOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const AttentionOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const LatentAttentionOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const RouteOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const AddNormedOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const CausalConvOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const RecurrenceOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const GateOp& op);
absl::Status RunChecked(const DeviceUnderTest& subject, const GatedNormOp& op);

template <typename T>
concept HasCheck =
    requires(const DeviceUnderTest& subject, const T& op) { RunChecked(subject, op); };

// For an operation that has a check. With no tokens there is nothing to check.
int TokensIn(const HasCheck auto& op) {
  if constexpr (requires { op.linear; }) {
    return op.linear.tokens;
  } else if constexpr (requires { op.batch; }) {
    return op.batch.tokens;
  } else {
    return op.tokens;
  }
}

// Leaves the output as it was, so the operations have still to run.
std::string KindOf(const DeviceUnderTest& subject, const Fusion& fusion);
absl::Status CheckFusion(const DeviceUnderTest& subject, const Fusion& fusion);

// Compares the plain kernel, on the last slice of `packed`, with the host's own decoding of it.
absl::Status CheckPacking(const DeviceUnderTest& subject, const Weights& packed,
                          const QuantMatrix& last);

}  // namespace bitsift::gpu
