#include "kernels/cpu/cpu_backend.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/panels.h"

namespace bitsift {
namespace cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const InstructionSet& instruction_set, int threads)
      : description_(instruction_set.description), device_(instruction_set.kernels, threads) {}

  DeviceInfo device() const override {
    const int threads = device_.pool.threads();
    return {.name = "cpu",
            .description =
                absl::StrFormat("%s, %d thread%s", description_, threads, threads == 1 ? "" : "s"),
            .rounds_inputs = true};
  }

  absl::StatusOr<int64_t> Reserve(std::span<const Op> largest) override {
    RETURN_IF_ERROR(device_.scratch.Grow(Planned(largest, {}), AllocateHostPages).status());
    return device_.scratch.sizes().bytes();
  }

  int64_t ScratchBytes(std::span<const Op> largest) const override {
    return Planned(largest, device_.scratch.sizes()).bytes();
  }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return device_.kernels.kv_page_bytes(shape);
  }
  int64_t LatentPageBytes(const LatentShape& shape) const override {
    return device_.kernels.latent_page_bytes(shape);
  }

  void Upload(void* device, const void* host, int64_t bytes) override {
    constexpr int64_t kPart = 1 << 17;
    if (bytes <= kPart) return HostBackend::Upload(device, host, bytes);
    device_.ForEach(CeilDiv(bytes, kPart), kPart / sizeof(float), [&](int64_t i, int /*thread*/) {
      HostBackend::Upload(static_cast<std::byte*>(device) + i * kPart,
                          static_cast<const std::byte*>(host) + i * kPart,
                          std::min(kPart, bytes - i * kPart));
    });
  }

  void Run(const Op& op) override {
    DCHECK(device_.scratch.sizes().Covers(Planned({&op, 1}, {})));
    std::visit([this](const auto& typed) { cpu::Run(device_, typed); }, op);
  }

  void RunAll(std::span<const Op> ops) override {
    const auto is_gemm = [](const Op& op) { return std::holds_alternative<LinearOp>(op); };
    for (auto op = ops.begin(); op != ops.end(); ++op) {
      const auto next = std::find_if(op + 1, ops.end(), is_gemm);
      device_.next_gemm = next != ops.end() ? &std::get<LinearOp>(*next) : nullptr;
      Run(*op);
    }
  }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence /*residence*/) override {
    return PanelWeights::Pack(slices, device_.kernels.panel_rows, arena_, device_.pool);
  }

  // `sizes`, grown to serve the operations.
  ScratchSizes Planned(std::span<const Op> ops, ScratchSizes sizes) const {
    for (const Op& op : ops)
      std::visit([&](const auto& typed) { Plan(device_, typed, sizes); }, op);
    return sizes;
  }

  std::string_view description_;
  Device device_;
  WeightArena arena_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> CreateCpuBackend(const cpu::InstructionSet& instruction_set, int threads) {
  return std::make_unique<cpu::CpuBackend>(instruction_set, threads);
}

}  // namespace bitsift
