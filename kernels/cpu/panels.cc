#include "kernels/cpu/panels.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/status.h"
#include "kernels/host_backend.h"

namespace bitsift::cpu {
namespace {

constexpr int64_t kSlabBytes = 64 << 20;
constexpr int64_t kAlignment = 64;

constexpr int kWordBytes = 4;
constexpr int kQuads = kBlockColumns / 4;

// Writes `width` bits of each code, from bit `low` on, as units that lie `step` bytes apart.
void WritePlane(std::span<const uint32_t, kBlockColumns> codes, int low, int width,
                std::byte* units, int64_t step) {
  std::array<uint8_t, kBlockColumns> parts;
  for (int i = 0; i < kBlockColumns; ++i) parts[i] = codes[i] >> low & ((1 << width) - 1);
  const auto quads = std::bit_cast<std::array<uint32_t, kQuads>>(parts);
  for (int quad = 0; quad < kQuads; units += step) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += width) word |= quads[quad++] << shift;
    std::memcpy(units, &word, kWordBytes);
  }
}

void ReadPlane(const std::byte* units, int64_t step, int low, int width,
               std::span<uint32_t, kBlockColumns> codes) {
  std::array<uint32_t, kQuads> quads;
  for (int quad = 0; quad < kQuads; units += step) {
    uint32_t word = 0;
    std::memcpy(&word, units, kWordBytes);
    for (int shift = 0; shift < 8; shift += width) quads[quad++] = word >> shift;
  }
  const auto parts = std::bit_cast<std::array<uint8_t, kBlockColumns>>(quads);
  for (int i = 0; i < kBlockColumns; ++i) codes[i] |= (parts[i] & ((1U << width) - 1)) << low;
}

// Calls visit(low, width) for each plane of a code, in their order. `low` also counts the units
// before the plane.
void ForEachPlane(int bits, const auto& visit) {
  for (int low = 0; low < bits; low += std::bit_floor(static_cast<unsigned>(bits - low))) {
    visit(low, std::bit_floor(static_cast<unsigned>(bits - low)));
  }
}

// A constant size turns each copy into one move.
void WithUnitBytes(int bits, const auto& visit) {
  if (bits == 8) return visit(std::integral_constant<int, 1>());
  if (bits == 16) return visit(std::integral_constant<int, 2>());
  visit(std::integral_constant<int, 4>());
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> WeightArena::Allocate(int64_t bytes) {
  bytes = RoundUp(bytes, kAlignment);
  if (used_ + bytes > size_) {
    const int64_t size = std::max(bytes, kSlabBytes);
    ASSIGN_OR_RETURN(slab_, AllocateHostPages(size));
    madvise(slab_.get(), size, MADV_HUGEPAGE);  // only advice, so failure does not matter
    size_ = size;
    used_ = 0;
  }
  used_ += bytes;
  return std::shared_ptr<std::byte>(slab_, slab_.get() + used_ - bytes);
}

PanelWeights::PanelWeights(std::span<const QuantMatrix* const> slices, int panel_rows)
    : Weights(slices), panel_rows_(panel_rows) {
  const Codec codec = format().codec;
  const int lower_bits = codec == Codec::kInt4Plus4 ? 4 : 0;
  bits_ = InfoOf(codec).bits - lower_bits;
  has_planes_ = HasPlanes(codec, bits_);
  matrix_ = {.codec = codec,
             .rows = rows(),
             .columns = columns(),
             .blocks = CeilDiv(columns(), kBlockColumns),
             .scale_layout = {format(), panel_rows, RoundUp(columns(), kBlockColumns)},
             .panel_count = CeilDiv(rows(), panel_rows)};
  const int64_t plane_bytes = matrix_.blocks * kBlockColumns / 8;  // of a row, for each bit
  matrix_.panel_bytes = panel_rows * plane_bytes * bits_;
  matrix_.lower_panel_bytes = panel_rows * plane_bytes * lower_bits;
}

absl::StatusOr<std::unique_ptr<Weights>> PanelWeights::Pack(
    std::span<const QuantMatrix* const> slices, int panel_rows, WeightArena& arena,
    ThreadPool& pool) {
  std::unique_ptr<PanelWeights> packed(new PanelWeights(slices, panel_rows));
  PanelMatrix& matrix = packed->matrix_;
  const int64_t panels = packed->slices() * matrix.panel_count;
  const int64_t lower_start = panels * matrix.panel_bytes;
  const int64_t scale_packs_start = lower_start + panels * matrix.lower_panel_bytes;
  const int64_t factors_start = scale_packs_start + panels * matrix.scale_layout.pack_bytes;
  ASSIGN_OR_RETURN(packed->storage_,
                   arena.Allocate(factors_start + panels * panel_rows * sizeof(float)));
  auto* factors = reinterpret_cast<float*>(packed->storage_.get() + factors_start);
  matrix.panels = packed->storage_.get();
  matrix.lower_panels = matrix.panels + lower_start;
  matrix.scale_packs = matrix.panels + scale_packs_start;
  matrix.row_factors = factors;
  const int64_t padded_rows = matrix.panel_count * panel_rows;
  pool.ParallelFor(panels * panel_rows, panel_rows,
                   [&](int64_t begin, int64_t end, int /*thread*/) {
                     for (int64_t i = begin; i < end; ++i) {
                       const auto [slice, row] = std::div(i, padded_rows);
                       if (row >= matrix.rows) continue;
                       packed->PackRow(*slices[slice], slice, row);
                       factors[i] = slices[slice]->row_factor(row);
                     }
                   });
  return packed;
}

PanelWeights::Place PanelWeights::PlaceOf(int slice, int64_t row, int64_t block) const {
  const auto [panel_in_slice, lane] = std::div(row, panel_rows_);
  const int64_t panel = slice * matrix_.panel_count + panel_in_slice;
  const int64_t block_bytes = panel_rows_ * kBlockColumns / 8 * bits_;
  std::byte* start = storage_.get() + panel * matrix_.panel_bytes;
  std::byte* lower_start =
      storage_.get() + (matrix_.lower_panels - matrix_.panels) + panel * matrix_.lower_panel_bytes;
  return {.units = start + block * block_bytes + lane * (has_planes_ ? kWordBytes : bits_ / 8),
          .lower_units = matrix_.lower_panel_bytes > 0
                             ? lower_start + block * block_bytes + lane * kWordBytes
                             : nullptr};
}

std::byte* PanelWeights::ScalePackOf(int slice, int64_t row) const {
  const int64_t panel = slice * matrix_.panel_count + row / panel_rows_;
  return storage_.get() + (matrix_.scale_packs - matrix_.panels) +
         panel * matrix_.scale_layout.pack_bytes;
}

void PanelWeights::WriteCodes(const BlockCodes& codes, const Place& place) const {
  const int64_t step = kWordBytes * panel_rows_;
  if (place.lower_units != nullptr) {
    WritePlane(codes, 4, 4, place.units, step);
    WritePlane(codes, 0, 4, place.lower_units, step);
  } else if (has_planes_) {
    ForEachPlane(bits_, [&](int low, int width) {
      WritePlane(codes, low, width, place.units + low * step, step);
    });
  } else {
    WithUnitBytes(bits_, [&](auto bytes) {
      for (int i = 0; i < kBlockColumns; ++i)
        std::memcpy(place.units + i * panel_rows_ * bytes, &codes[i], bytes);
    });
  }
}

PanelWeights::BlockCodes PanelWeights::ReadCodes(const Place& place, Precision precision) const {
  const int64_t step = kWordBytes * panel_rows_;
  BlockCodes codes{};
  if (place.lower_units != nullptr) {
    ReadPlane(place.units, step, 4, 4, codes);
    if (precision == Precision::kFull) ReadPlane(place.lower_units, step, 0, 4, codes);
  } else if (has_planes_) {
    ForEachPlane(bits_, [&](int low, int width) {
      ReadPlane(place.units + low * step, step, low, width, codes);
    });
  } else {
    WithUnitBytes(bits_, [&](auto bytes) {
      for (int i = 0; i < kBlockColumns; ++i)
        std::memcpy(&codes[i], place.units + i * panel_rows_ * bytes, bytes);
    });
  }
  return codes;
}

void PanelWeights::PackRow(const QuantMatrix& source, int slice, int64_t row) {
  const CodecInfo& codec = InfoOf(format().codec);
  int64_t block = 0;
  if (has_planes_ && bits_ == 8) {
    // Four 8-bit codes are a unit as they stand. Unpacking them would be half of a cached start.
    block = columns() / kBlockColumns;
    const std::byte* const codes = source.codes(row).data();
    std::byte* const units = PlaceOf(slice, row, 0).units;
    const int64_t step = kWordBytes * panel_rows_;
    for (int64_t quad = 0; quad < block * kQuads; ++quad)
      std::memcpy(units + quad * step, codes + quad * kWordBytes, kWordBytes);
  }
  for (; block < matrix_.blocks; ++block) {
    const int64_t column = block * kBlockColumns;
    BlockCodes codes{};
    codec.unpack_run(&source.codes(row)[column / 8 * codec.bits],
                     std::span(codes).first(std::min<int64_t>(kBlockColumns, columns() - column)));
    WriteCodes(codes, PlaceOf(slice, row, block));
  }
  matrix_.scale_layout.WriteLane(source, row, ScalePackOf(slice, row), row % panel_rows_);
}

void PanelWeights::DecodeRow(int slice, int64_t row, std::span<float> values,
                             Precision precision) const {
  static const InputMap direct;
  const InputMap& map = input_maps().empty() ? direct : input_maps()[slice];
  const bool coarse = matrix_.codec == Codec::kInt4Plus4 && precision == Precision::kCoarse;
  const auto decode = coarse ? CoarseValue : InfoOf(matrix_.codec).decode;
  const float factor = matrix_.row_factors[slice * matrix_.panel_count * panel_rows_ + row];
  BlockCodes codes{};
  QuantParams params;
  for (int64_t column = 0; column < columns(); ++column) {
    if (column % kBlockColumns == 0)
      codes = ReadCodes(PlaceOf(slice, row, column / kBlockColumns), precision);
    if (column % kGroupQuantum == 0 && matrix_.scale_layout.groups > 0)
      params = matrix_.scale_layout.ReadLane(ScalePackOf(slice, row), row % panel_rows_, column);
    values[map.InputOf(column)] =
        params.Apply(decode(codes[column % kBlockColumns])) * factor * map.ScaleOf(column);
  }
}

}  // namespace bitsift::cpu
