#include "kernels/cuda/weights/packed_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/weights/wide_scales.h"
#include "kernels/quant/float_formats.h"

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

float LargestF16Scale(const QuantMatrix& source) {
  int magnitude = 0;
  for (int64_t row = 0; row < source.rows(); ++row) {
    for (const uint16_t scale : source.scales<uint16_t>(row))
      magnitude = std::max(magnitude, scale & 0x7FFF);
  }
  return F16ToFloat(static_cast<uint16_t>(magnitude));
}

// What stretches all the weights that a row could hold over the range of an 8-bit type. It has a
// sign, so that a row of int8 with one scale keeps its codes.
float ByteGain(const QuantMatrix& source, int64_t row, GemmType type) {
  const CodecInfo& codec = InfoOf(source.format().codec);
  const std::array ends = {codec.decode(codec.encode(-1e9F)), codec.decode(codec.encode(1e9F))};
  float below = 1e-30F;
  float above = 1e-30F;
  for (int64_t group = 0; group < source.groups(); ++group) {
    const QuantParams params = source.Params(row, group);
    for (const float end : ends) {
      below = std::max(below, -params.Apply(end));
      above = std::max(above, params.Apply(end));
    }
  }
  if (type == GemmType::kFp8) return 448 / std::max(below, above);
  return below >= above ? std::min(128 / below, 127 / above) : -std::min(128 / above, 127 / below);
}

// Everything of a slice but its codes, as it lies on the device from `matrix.scale_packs` on.
std::vector<std::byte> LayOutScales(const QuantMatrix& source, const PackedMatrix& matrix,
                                    GemmType activations) {
  const QuantFormat format = source.format();
  std::vector<std::byte> bytes(reinterpret_cast<std::byte*>(matrix.codes) + matrix.slice_bytes -
                               matrix.scale_packs);
  const auto write = [&]<typename T>(T* array, int64_t index, T value) {
    std::memcpy(&bytes[reinterpret_cast<std::byte*>(array + index) - matrix.scale_packs], &value,
                sizeof(T));
  };
  for (int row = 0; row < matrix.rows; ++row) {
    std::byte* pack = bytes.data() + row / kStripRows * matrix.scale_layout.pack_bytes;
    const int lane = row % kHalfStrip * 2 + row / kHalfStrip % 2;
    const float power = WriteScales(source, row, matrix.scale_layout, pack, lane);
    const float factor =
        format.codec == Codec::kF32 ? NarrowingFactor(source.codes(row)) : source.row_factor(row);
    write(matrix.factors, row, factor * power);
    if (matrix.gains != nullptr)
      write(matrix.gains, row, ByteGain(source, row, activations) * power);
  }
  for (int row = matrix.rows; matrix.gains != nullptr && row < matrix.strips * kStripRows; ++row)
    write(matrix.gains, row, 1.0F);
  const DeviceInputMap& map = matrix.input_map;
  for (int64_t column = 0; column < source.columns(); ++column) {
    if (map.order != nullptr)
      write(map.order, column, static_cast<int32_t>(source.input_map().InputOf(column)));
    if (map.scales != nullptr) write(map.scales, column, source.input_map().ScaleOf(column));
  }
  return bytes;
}

// Takes pieces to the device through one buffer, as many at once as it holds. A copy from pageable
// memory may wait for the device, so a stack of small experts must not make one for each.
class PieceUploader {
 public:
  using Consumer = std::function<void(const std::byte* on_device)>;

  // The space that a piece takes.
  static int64_t Padded(int64_t bytes) { return RoundUp(bytes, kSliceAlignment); }

  PieceUploader(const Queue& queue, Buffer buffer, int64_t capacity)
      : queue_(queue), buffer_(std::move(buffer)), capacity_(capacity) {
    gathered_.reserve(capacity);
  }

  // `consume` will queue the work that reads the piece.
  absl::Status Add(std::span<const std::byte> piece, Consumer consume) {
    if (std::ssize(gathered_) + Padded(std::ssize(piece)) > capacity_) RETURN_IF_ERROR(Flush());
    consumers_.emplace_back(buffer_.get() + gathered_.size(), std::move(consume));
    gathered_.insert(gathered_.end(), piece.begin(), piece.end());
    gathered_.resize(Padded(std::ssize(gathered_)));
    return absl::OkStatus();
  }

  // Must come last, even after a failure, since queued work reads the buffer.
  absl::Status Finish() {
    absl::Status status = Flush();
    status.Update(CudaStatus(cudaStreamSynchronize(queue_.stream), "repacking weights"));
    return status;
  }

 private:
  // A copy from pageable memory has read its source when it returns.
  absl::Status Flush() {
    RETURN_IF_ERROR(CudaStatus(cudaMemcpyAsync(buffer_.get(), gathered_.data(), gathered_.size(),
                                               cudaMemcpyHostToDevice, queue_.stream),
                               "copying weights"));
    for (const auto& [piece, consume] : consumers_) consume(piece);
    gathered_.clear();
    consumers_.clear();
    return CudaStatus(cudaGetLastError(), "repacking weights");
  }

  const Queue& queue_;
  Buffer buffer_;
  int64_t capacity_;
  std::vector<std::byte> gathered_;
  std::vector<std::pair<const std::byte*, Consumer>> consumers_;
};

absl::Status AddSlice(const Queue& queue, const QuantMatrix& source, const PackedMatrix& matrix,
                      int64_t piece_rows, PieceUploader& uploader) {
  const std::vector<std::byte> params = LayOutScales(source, matrix, queue.options.activations);
  RETURN_IF_ERROR(
      uploader.Add(params, [&queue, matrix, bytes = params.size()](const std::byte* piece) {
        cudaMemcpyAsync(matrix.scale_packs, piece, bytes, cudaMemcpyDefault, queue.stream);
      }));
  for (int64_t first = 0; first < source.rows(); first += piece_rows) {
    const int64_t count = std::min(piece_rows, source.rows() - first);
    const std::span<const std::byte> codes(source.codes(first).data(), count * source.row_bytes());
    RETURN_IF_ERROR(
        uploader.Add(codes, [&queue, &source, matrix, first, count](const std::byte* piece) {
          LaunchRepack(queue, source.format().codec,
                       {.codes = piece,
                        .first = static_cast<int>(first),
                        .count = static_cast<int>(count),
                        .columns = static_cast<int>(source.columns()),
                        .row_bytes = source.row_bytes()},
                       matrix);
        }));
  }
  return absl::OkStatus();
}

absl::Status Fill(const Queue& queue, std::span<const QuantMatrix* const> slices,
                  const PackedMatrix& stack) {
  const QuantMatrix& shape = *slices[0];
  const int64_t piece_rows =
      std::min(shape.rows(), RoundUp(CeilDiv(kPieceBytes, shape.row_bytes()), kStripRows));
  const int64_t terms_bytes =
      stack.slice_bytes - (stack.scale_packs - reinterpret_cast<std::byte*>(stack.codes));
  const int64_t pieces_bytes =
      PieceUploader::Padded(terms_bytes) + PieceUploader::Padded(piece_rows * shape.row_bytes());
  const int64_t capacity =
      pieces_bytes * std::clamp<int64_t>(kPieceBytes / pieces_bytes, 1, stack.slices);
  ASSIGN_OR_RETURN(Buffer buffer, AllocateOnDevice(capacity));
  PieceUploader uploader(queue, std::move(buffer), capacity);
  absl::Status status;
  for (int i = 0; i < stack.slices && status.ok(); ++i)
    status = AddSlice(queue, *slices[i], stack.Moved(i * stack.slice_bytes), piece_rows, uploader);
  status.Update(uploader.Finish());
  return status;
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
  PackedMatrix matrix{.scale_layout = {NarrowestFormat(slices), kStripRows, columns},
                      .rows = static_cast<int>(source.rows()),
                      .strips = static_cast<int>(rows / kStripRows),
                      .tiles = static_cast<int>(columns / kTileColumns)};
  if (IsQuantized(format.codec)) {
    matrix.group_reciprocal =
        CeilDiv((int64_t{1} << 30) * kUnitColumns, matrix.scale_layout.format.group_size);
  }
  if (format.codec == Codec::kInt4Plus4 && format.is_plain())
    matrix.largest_scale = LargestF16Scale(source);

  // Room for a part of the input map, if any slice has it.
  const auto map_bytes = [&](auto part) {
    const auto lacks = [&](const QuantMatrix* slice) { return (slice->input_map().*part).empty(); };
    return std::ranges::all_of(slices, lacks) ? 0 : 4 * source.columns();
  };
  const int64_t packs_start = rows * columns * std::min(InfoOf(format.codec).bits, 16) / 8;
  const int64_t factors_start = packs_start + matrix.strips * matrix.scale_layout.pack_bytes;
  const bool has_gains =
      queue.options.activations != GemmType::k16Bit && HasByteKernels(format.codec);
  const int64_t order_start = factors_start + rows * (has_gains ? 8 : 4);
  const int64_t scales_start = order_start + map_bytes(&InputMap::order);
  const int64_t end = scales_start + map_bytes(&InputMap::scales);
  matrix.slices = static_cast<int>(slices.size());
  matrix.slice_bytes = RoundUp(end, kSliceAlignment);
  const auto allocate = residence == Residence::kHost ? AllocatePinned : AllocateOnDevice;
  ASSIGN_OR_RETURN(Buffer memory, allocate(matrix.slices * matrix.slice_bytes));
  matrix.codes = As<uint4>(memory);
  matrix.scale_packs = memory.get() + packs_start;
  matrix.factors = reinterpret_cast<float*>(memory.get() + factors_start);
  if (has_gains) matrix.gains = matrix.factors + rows;
  if (order_start < scales_start)
    matrix.input_map.order = reinterpret_cast<int32_t*>(memory.get() + order_start);
  if (scales_start < end)
    matrix.input_map.scales = reinterpret_cast<float*>(memory.get() + scales_start);
  RETURN_IF_ERROR(Fill(queue, slices, matrix));
  return std::make_unique<PackedWeights>(slices, std::move(memory), matrix);
}

}  // namespace bitsift::gpu
