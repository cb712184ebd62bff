#include "kernels/cuda/packed_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/status.h"

namespace bitsift::gpu {
namespace {

// Up to here, PackedMatrix::group_reciprocal is exact for every group size.
constexpr int64_t kMaxColumns = 1 << 20;
// The rows of a fused projection are counted in an int.
constexpr int64_t kMaxRows = 1 << 28;
// A matrix crosses to the device in pieces of about this size, so loading needs little spare
// memory.
constexpr int64_t kPieceBytes = 32 << 20;
constexpr int64_t kSliceAlignment = 128;  // a cache line

// The power of two that brings a row of f32 weights just under 2^14.
float NarrowingFactor(std::span<const std::byte> row) {
  float largest = 0;
  for (size_t i = 0; i < row.size(); i += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &row[i], sizeof(float));
    largest = std::max(largest, std::abs(value));
  }
  return std::ldexp(1.0F, std::clamp(std::ilogb(largest), -100, 127) - 13);
}

absl::Status Upload(const Queue& queue, void* device, const void* host, int64_t bytes) {
  return CudaStatus(cudaMemcpyAsync(device, host, bytes, cudaMemcpyDefault, queue.stream),
                    "copying weights");
}

absl::Status Fill(const Queue& queue, const QuantMatrix& source, const PackedMatrix& matrix) {
  const Codec codec = source.format().codec;
  std::vector<float> factors(int64_t{matrix.strips} * kStripRows);
  for (int row = 0; row < matrix.rows; ++row) {
    factors[row] =
        codec == Codec::kF32 ? NarrowingFactor(source.codes(row)) : source.row_factor(row);
  }
  RETURN_IF_ERROR(Upload(queue, matrix.factors, factors.data(), std::ssize(factors) * 4));

  const int64_t piece_rows =
      std::min(source.rows(), RoundUp(CeilDiv(kPieceBytes, source.row_bytes()), kStripRows));
  const int64_t scale_bytes = source.groups() * 2;
  ASSIGN_OR_RETURN(const Buffer codes, AllocateOnDevice(piece_rows * source.row_bytes()));
  ASSIGN_OR_RETURN(const Buffer scales, AllocateOnDevice(piece_rows * scale_bytes));
  for (int64_t first = 0; first < source.rows(); first += piece_rows) {
    const int64_t count = std::min(piece_rows, source.rows() - first);
    RETURN_IF_ERROR(
        Upload(queue, codes.get(), source.codes(first).data(), count * source.row_bytes()));
    if (IsQuantized(codec)) {
      RETURN_IF_ERROR(
          Upload(queue, scales.get(), source.scales(first).data(), count * scale_bytes));
    }
    LaunchRepack(queue, codec,
                 {.codes = codes.get(),
                  .scales = As<uint16_t>(scales),
                  .first = static_cast<int>(first),
                  .count = static_cast<int>(count),
                  .columns = static_cast<int>(source.columns()),
                  .groups = static_cast<int>(source.groups()),
                  .group_size = static_cast<int>(source.format().group_size),
                  .row_bytes = source.row_bytes()},
                 matrix);
    RETURN_IF_ERROR(CudaStatus(cudaGetLastError(), "repacking weights"));
  }
  return CudaStatus(cudaStreamSynchronize(queue.stream), "repacking weights");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Weights>> PackedWeights::Create(
    const Queue& queue, std::span<const QuantMatrix* const> slices, Residence residence) {
  const QuantMatrix& source = *slices[0];
  if (source.rows() < 1 || source.rows() > kMaxRows || source.columns() < 1 ||
      source.columns() > kMaxColumns) {
    return Invalid("a matrix on the GPU has 1 to %d rows and 1 to %d columns, got %d x %d",
                   kMaxRows, kMaxColumns, source.rows(), source.columns());
  }
  const QuantFormat format = source.format();
  const int64_t rows = RoundUp(source.rows(), kStripRows);
  const int64_t columns = RoundUp(source.columns(), kTileColumns);
  PackedMatrix matrix{.rows = static_cast<int>(source.rows()),
                      .strips = static_cast<int>(rows / kStripRows),
                      .tiles = static_cast<int>(columns / kTileColumns)};
  if (IsQuantized(format.codec)) {
    matrix.half_groups = format.group_size % kUnitColumns != 0;
    const int64_t group_size = matrix.half_groups ? kUnitColumns / 2 : format.group_size;
    matrix.groups = CeilDiv(columns, group_size);
    matrix.group_reciprocal = CeilDiv((int64_t{1} << 30) * kUnitColumns, group_size);
  }

  const int64_t code_bytes = rows * columns * std::min(InfoOf(format.codec).bits, 16) / 8;
  const int64_t scale_bytes = rows * matrix.groups * 2;
  matrix.slices = static_cast<int>(slices.size());
  matrix.slice_bytes = RoundUp(code_bytes + scale_bytes + rows * 4, kSliceAlignment);
  const auto allocate = residence == Residence::kHost ? AllocatePinned : AllocateOnDevice;
  ASSIGN_OR_RETURN(Buffer memory, allocate(matrix.slices * matrix.slice_bytes));
  matrix.codes = As<uint4>(memory);
  matrix.scales = reinterpret_cast<uint32_t*>(memory.get() + code_bytes);
  matrix.factors = reinterpret_cast<float*>(memory.get() + code_bytes + scale_bytes);
  for (int i = 0; i < matrix.slices; ++i) {
    RETURN_IF_ERROR(Fill(queue, *slices[i], matrix.Moved(i * matrix.slice_bytes)));
  }
  return std::make_unique<PackedWeights>(slices, std::move(memory), matrix);
}

}  // namespace bitsift::gpu
