// Packs eight matrices as FP6, and expands chosen ones: on a GPU if there is one, or on the CPU.

#include <cstdio>
#include <deque>
#include <vector>

#include "base/status.h"
#include "kernels/devices.h"
#include "kernels/quant/quantize.h"

namespace {

using namespace bitsift;

constexpr int64_t kRows = 64;
constexpr int64_t kColumns = 256;

// Every weight of expert e is e.
absl::StatusOr<std::unique_ptr<Weights>> PackExperts(Backend& backend) {
  ThreadPool pool(DefaultThreadCount());
  ASSIGN_OR_RETURN(const QuantFormat format, ParseFormat("fp6"));
  std::deque<QuantMatrix> experts;
  std::vector<const QuantMatrix*> slices;
  for (int expert = 0; expert < 8; ++expert) {
    const std::vector<float> weights(kRows * kColumns, expert);
    const auto* bytes = reinterpret_cast<const std::byte*>(weights.data());
    ASSIGN_OR_RETURN(
        experts.emplace_back(format, 0, 0),
        Quantize(QuantMatrix::View(Codec::kF32, kRows, kColumns, bytes), format, pool));
    slices.push_back(&experts.back());
  }
  return backend.Pack(slices);
}

absl::Status Run() {
  ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice("auto", DefaultThreadCount()));
  Backend& backend = *device.backend;
  ASSIGN_OR_RETURN(const std::unique_ptr<Weights> stack, PackExperts(backend));

  // Any device memory will do, such as a tensor of your own.
  const std::vector<int32_t> indexes = {5, 2, 5, 99};
  std::vector<float> values(indexes.size() * kRows * kColumns);
  int32_t rejected = 0;
  const int64_t index_bytes = std::span(indexes).size_bytes();
  const int64_t value_bytes = std::span(values).size_bytes();
  ASSIGN_OR_RETURN(const Buffer device_indexes, backend.Allocate(index_bytes));
  ASSIGN_OR_RETURN(const Buffer device_values, backend.Allocate(value_bytes));
  ASSIGN_OR_RETURN(const Buffer device_rejected, backend.Allocate(sizeof(rejected)));

  backend.Upload(device_indexes.get(), indexes.data(), index_bytes);
  backend.Upload(device_rejected.get(), &rejected, sizeof(rejected));
  backend.Dequantize({.stack = stack.get(),
                      .count = 4,
                      .indexes = As<int32_t>(device_indexes),
                      .type = Codec::kF32,
                      .output = device_values.get(),
                      .rejected = As<int32_t>(device_rejected)});
  backend.Download(values.data(), device_values.get(), value_bytes);
  backend.Download(&rejected, device_rejected.get(), sizeof(rejected));
  RETURN_IF_ERROR(backend.Finish());

  for (int i = 0; i < 3; ++i) std::printf("%.2f ", values[i * kRows * kColumns]);
  std::printf("and %d rejected\n", rejected);
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
