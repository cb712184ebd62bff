#include "kernels/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/cgroup.h"
#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

MemoryInfo MachineMemory() {
  const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // Only this file counts the page cache that the kernel would give up.
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (int64_t kilobytes = 0; word == "MemAvailable:" && meminfo >> kilobytes) {
      return {total, kilobytes * 1024};
    }
  }
  return {total, total};
}

}  // namespace

absl::StatusOr<Buffer> AllocateHostPages(int64_t bytes) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("out of memory: cannot allocate %d MiB", CeilDiv(bytes, 1 << 20)));
  }
  return Buffer(static_cast<std::byte*>(pages), [size](std::byte* start) { munmap(start, size); });
}

MemoryInfo HostMemory() {
  const MemoryInfo machine = MachineMemory();
  const std::optional<CgroupMemory> group = CgroupMemoryLimit();
  if (!group) return machine;
  return {std::min(machine.total_bytes, group->limit_bytes),
          std::min(machine.free_bytes, group->free_bytes)};
}

void HostBackend::Upload(void* device, const void* host, int64_t bytes) {
  std::copy_n(static_cast<const std::byte*>(host), bytes, static_cast<std::byte*>(device));
}

void HostBackend::Download(void* host, const void* device, int64_t bytes) {
  Upload(host, device, bytes);
}

absl::StatusOr<int> HostBackend::CacheExperts(std::span<const ExpertWeights> /*layers*/,
                                              int64_t /*bytes*/) {
  return absl::FailedPreconditionError("only a GPU has a cache of experts");
}

void CountRejected(const DequantizeOp& op) {
  for (int i = 0; i < op.count; ++i) {
    if (!IsSlice(*op.stack, op.indexes[i])) ++*op.rejected;
  }
}

void StoreDequantized(const DequantizeOp& op, int64_t first, std::span<const float> values) {
  if (op.type == Codec::kF32) {
    std::ranges::copy(values, static_cast<float*>(op.output) + first);
  } else {
    std::ranges::transform(values, static_cast<uint16_t*>(op.output) + first,
                           op.type == Codec::kF16 ? FloatToF16 : FloatToBf16);
  }
}

}  // namespace bitsift
