#include "kernels/cuda/packed_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/kernel_choice.h"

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

// Divides the f32 or bf16 scales of a lane by the power of two that brings them within [-1, 1], and
// returns it. No weight changes, and the kernels can scale in f16.
float NormalizeScales(const TermBands& bands, std::byte* band, int lane) {
  // Both types are the upper bytes of a float.
  const int bytes = bands.format.scale_bytes();
  const auto update_each = [&](const auto& update) {
    for (int group = 0; group < bands.groups; ++group) {
      std::byte* place = band + bands.GroupStart(group, 0) + ptrdiff_t{lane} * bytes;
      std::array<std::byte, sizeof(float)> scale{};
      std::copy_n(place, bytes, scale.end() - bytes);
      scale = std::bit_cast<decltype(scale)>(update(std::bit_cast<float>(scale)));
      std::copy_n(scale.end() - bytes, bytes, place);
    }
  };
  float largest = 0;
  update_each([&](float scale) {
    largest = std::max(largest, std::abs(scale));
    return scale;
  });
  const float power = std::ldexp(1.0F, std::clamp(std::ilogb(largest), -100, 126) + 1);
  update_each([&](float scale) { return scale / power; });
  return power;
}

// What stretches all the weights that a row could hold over the range of an 8-bit type. It has a
// sign, so that a row of int8 with one scale keeps its codes.
float ByteGain(const QuantMatrix& source, int64_t row, Activations type) {
  const CodecInfo& codec = InfoOf(source.format().codec);
  const std::array ends = {codec.decode(codec.encode(-1e9F)), codec.decode(codec.encode(1e9F))};
  float below = 1e-30F;
  float above = 1e-30F;
  for (int64_t group = 0; group < source.groups(); ++group) {
    const GroupTerms terms = source.Terms(row, group);
    for (const float end : ends) {
      below = std::max(below, -terms.Apply(end));
      above = std::max(above, terms.Apply(end));
    }
  }
  if (type == Activations::kFp8) return 448 / std::max(below, above);
  return below >= above ? std::min(128 / below, 127 / above) : -std::min(128 / above, 127 / below);
}

// Everything but the codes. A copy from pageable memory has read its source when it returns.
absl::Status UploadTerms(const Queue& queue, const QuantMatrix& source,
                         const PackedMatrix& matrix) {
  const QuantFormat format = source.format();
  const bool wide_scales =
      format.scale_type == ScaleType::kF32 || format.scale_type == ScaleType::kBf16;
  std::vector<std::byte> terms(matrix.strips * matrix.bands.band_bytes);
  std::vector<float> factors(int64_t{matrix.strips} * kStripRows);
  std::vector<float> gains(matrix.gains != nullptr ? factors.size() : 0, 1);
  for (int row = 0; row < matrix.rows; ++row) {
    std::byte* band = terms.data() + row / kStripRows * matrix.bands.band_bytes;
    const int lane = row % kHalfStrip * 2 + row / kHalfStrip % 2;
    matrix.bands.WriteLane(source, row, band, lane);
    factors[row] =
        format.codec == Codec::kF32 ? NarrowingFactor(source.codes(row)) : source.row_factor(row);
    const float power = wide_scales ? NormalizeScales(matrix.bands, band, lane) : 1;
    factors[row] *= power;
    if (!gains.empty()) gains[row] = ByteGain(source, row, queue.options.activations) * power;
  }
  std::vector<int32_t> order;
  std::vector<float> scales;
  for (int64_t column = 0; column < source.columns(); ++column) {
    if (matrix.input_map.order != nullptr) order.push_back(source.input_map().InputOf(column));
    if (matrix.input_map.scales != nullptr) scales.push_back(source.input_map().ScaleOf(column));
  }
  const auto upload = [&](void* device, const auto& host) {
    if (host.empty()) return absl::OkStatus();
    return Upload(queue, device, host.data(), std::span(host).size_bytes());
  };
  RETURN_IF_ERROR(upload(matrix.terms, terms));
  RETURN_IF_ERROR(upload(matrix.input_map.order, order));
  RETURN_IF_ERROR(upload(matrix.input_map.scales, scales));
  RETURN_IF_ERROR(upload(matrix.gains, gains));
  return upload(matrix.factors, factors);
}

absl::Status Fill(const Queue& queue, const QuantMatrix& source, const PackedMatrix& matrix) {
  RETURN_IF_ERROR(UploadTerms(queue, source, matrix));
  const int64_t piece_rows =
      std::min(source.rows(), RoundUp(CeilDiv(kPieceBytes, source.row_bytes()), kStripRows));
  ASSIGN_OR_RETURN(const Buffer codes, AllocateOnDevice(piece_rows * source.row_bytes()));
  for (int64_t first = 0; first < source.rows(); first += piece_rows) {
    const int64_t count = std::min(piece_rows, source.rows() - first);
    RETURN_IF_ERROR(
        Upload(queue, codes.get(), source.codes(first).data(), count * source.row_bytes()));
    LaunchRepack(queue, source.format().codec,
                 {.codes = codes.get(),
                  .first = static_cast<int>(first),
                  .count = static_cast<int>(count),
                  .columns = static_cast<int>(source.columns()),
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
  PackedMatrix matrix{.bands = {format, kStripRows, columns},
                      .rows = static_cast<int>(source.rows()),
                      .strips = static_cast<int>(rows / kStripRows),
                      .tiles = static_cast<int>(columns / kTileColumns)};
  if (IsQuantized(format.codec)) {
    matrix.group_reciprocal =
        CeilDiv((int64_t{1} << 30) * kUnitColumns, matrix.bands.format.group_size);
  }

  // Room for a part of the input map, if any slice has it.
  const auto map_bytes = [&](auto part) {
    const auto lacks = [&](const QuantMatrix* slice) { return (slice->input_map().*part).empty(); };
    return std::ranges::all_of(slices, lacks) ? 0 : 4 * source.columns();
  };
  const int64_t terms_start = rows * columns * std::min(InfoOf(format.codec).bits, 16) / 8;
  const int64_t factors_start = terms_start + matrix.strips * matrix.bands.band_bytes;
  const bool has_gains =
      queue.options.activations != Activations::k16Bit && HasByteKernels(format.codec);
  const int64_t order_start = factors_start + rows * (has_gains ? 8 : 4);
  const int64_t scales_start = order_start + map_bytes(&InputMap::order);
  const int64_t end = scales_start + map_bytes(&InputMap::scales);
  matrix.slices = static_cast<int>(slices.size());
  matrix.slice_bytes = RoundUp(end, kSliceAlignment);
  const auto allocate = residence == Residence::kHost ? AllocatePinned : AllocateOnDevice;
  ASSIGN_OR_RETURN(Buffer memory, allocate(matrix.slices * matrix.slice_bytes));
  matrix.codes = As<uint4>(memory);
  matrix.terms = memory.get() + terms_start;
  matrix.factors = reinterpret_cast<float*>(memory.get() + factors_start);
  if (has_gains) matrix.gains = matrix.factors + rows;
  if (order_start < scales_start)
    matrix.input_map.order = reinterpret_cast<int32_t*>(memory.get() + order_start);
  if (scales_start < end)
    matrix.input_map.scales = reinterpret_cast<float*>(memory.get() + scales_start);
  for (int i = 0; i < matrix.slices; ++i) {
    RETURN_IF_ERROR(Fill(queue, *slices[i], matrix.Moved(i * matrix.slice_bytes)));
  }
  return std::make_unique<PackedWeights>(slices, std::move(memory), matrix);
}

}  // namespace bitsift::gpu
