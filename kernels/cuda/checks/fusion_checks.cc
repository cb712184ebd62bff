// A fusion is compared with its operations one at a time, which have checks of their own.

#include "kernels/cuda/checks/checks.h"
#include "kernels/cuda/checks/comparison.h"

namespace bitsift::gpu {

std::string KindOf(const DeviceUnderTest& subject, const Fusion& fusion) {
  std::string kind = "the fusion";
  const char* link = " of ";
  for (const Op& op : fusion.ops) {
    std::visit(
        [&]<typename T>(const T& typed) {
          if constexpr (HasCheck<T>) kind += std::exchange(link, "; and ") + KindOf(subject, typed);
        },
        op);
  }
  return kind;
}

absl::Status CheckFusion(const DeviceUnderTest& subject, const Fusion& fusion) {
  Backend& backend = subject.backend;
  const auto read = [&] {
    return CopyToHost(backend, fusion.output.data(), std::ssize(fusion.output));
  };
  ASSIGN_OR_RETURN(const std::vector<float> before, read());
  const auto restore = [&] {
    backend.Upload(fusion.output.data(), before.data(), fusion.output.size_bytes());
  };
  // First, so that it cannot pass on what the others leave in scratch memory.
  fusion.run();
  ASSIGN_OR_RETURN(const std::vector<float> fused, read());
  restore();
  for (const Op& op : fusion.ops) backend.Run(op);
  ASSIGN_OR_RETURN(const std::vector<float> expected, read());
  restore();
  RETURN_IF_ERROR(backend.Finish());
  return CompareFloats(fused, expected, fusion.width);
}

}  // namespace bitsift::gpu
