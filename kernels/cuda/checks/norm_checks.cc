// The check of a norm on its own, against the reference back end.

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"
#include "kernels/reference/reference_backend.h"

namespace bitsift::gpu {

std::string KindOf(const DeviceUnderTest& /*subject*/, const AddNormedOp& op) {
  return absl::StrFormat("the norm of %d %s", op.width, op.accumulate ? "outputs" : "values");
}

absl::Status RunChecked(const DeviceUnderTest& subject, const AddNormedOp& op) {
  const int64_t count = op.tokens * op.width;
  HostCopies copies(subject.backend);
  AddNormedOp on_host = op;
  RETURN_IF_ERROR(copies.Take(on_host.input, count));
  RETURN_IF_ERROR(copies.Take(on_host.output, count));
  RETURN_IF_ERROR(copies.Take(on_host.norm.weight, op.width));
  CreateReferenceBackend()->Run(on_host);
  subject.backend.Run(op);
  return CompareFloats(subject.backend, op.output, {on_host.output, on_host.output + count},
                       op.width);
}

}  // namespace bitsift::gpu
