#include "kernels/cpu/panels.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/status.h"
#include "kernels/host_backend.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::cpu {
namespace {

constexpr int64_t kSlabBytes = 64 << 20;
constexpr int64_t kAlignment = 64;

// One row's codes for one block.
using BlockCodes = std::array<std::byte, kBlockColumns * sizeof(float)>;

// Exchanges the bits under `mask` with those `distance` above them.
uint32_t SwapBits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
uint32_t InterleaveNibbles(uint32_t word) {
  return SwapBits(SwapBits(word, 0xFF00, 8), 0x00F000F0, 4);
}
uint32_t SeparateNibbles(uint32_t word) {
  return SwapBits(SwapBits(word, 0x00F000F0, 4), 0xFF00, 8);
}

template <typename Unit>
void CopyUnitsAs(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_step, from + i * from_step, sizeof(Unit));
}

auto UnitCopier(int64_t unit_bytes) {
  if (unit_bytes == 1) return &CopyUnitsAs<uint8_t>;
  return unit_bytes == 2 ? &CopyUnitsAs<uint16_t> : &CopyUnitsAs<uint32_t>;
}

void ReorderNibbles(BlockCodes& codes, uint32_t (*reorder)(uint32_t)) {
  std::array<uint32_t, kBlockColumns / 8> words;
  std::memcpy(words.data(), codes.data(), sizeof(words));
  std::ranges::transform(words, words.begin(), reorder);
  std::memcpy(codes.data(), words.data(), sizeof(words));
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

PanelWeights::PanelWeights(const QuantMatrix& source, int panel_rows)
    : Weights(source.format(), source.rows(), source.columns()),
      panel_rows_(panel_rows),
      unit_bytes_(MultipliesInIntegers(format().codec) ? 4 : InfoOf(format().codec).bits / 8),
      block_bytes_(kBlockColumns * InfoOf(format().codec).bits / 8),
      scale_bytes_(source.groups() > 0 ? 2 : 0) {
  const int64_t blocks = CeilDiv(columns(), kBlockColumns);
  matrix_ = {.codec = format().codec,
             .rows = rows(),
             .columns = columns(),
             .blocks = blocks,
             .group_blocks = source.groups() > 0 ? format().group_size / kBlockColumns : blocks,
             .panel_bytes = panel_rows * (blocks * block_bytes_ + source.groups() * scale_bytes_)};
}

absl::StatusOr<std::unique_ptr<Weights>> PanelWeights::Pack(const QuantMatrix& source,
                                                            int panel_rows, WeightArena& arena,
                                                            ThreadPool& pool) {
  std::unique_ptr<PanelWeights> packed(new PanelWeights(source, panel_rows));
  const int64_t panel_bytes = packed->panels() * packed->matrix_.panel_bytes;
  ASSIGN_OR_RETURN(packed->storage_,
                   arena.Allocate(panel_bytes + packed->panels() * panel_rows * sizeof(float)));
  auto* factors = reinterpret_cast<float*>(packed->storage_.get() + panel_bytes);
  packed->matrix_.panels = packed->storage_.get();
  packed->matrix_.row_factors = factors;
  pool.ParallelFor(source.rows(), panel_rows, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t row = begin; row < end; ++row) {
      packed->PackRow(source, row);
      factors[row] = source.row_factor(row);
    }
  });
  return packed;
}

std::byte* PanelWeights::Scale(int64_t row, int64_t group) const {
  const int64_t before = group * (scale_bytes_ + matrix_.group_blocks * block_bytes_);
  return storage_.get() + row / panel_rows_ * matrix_.panel_bytes + before * panel_rows_ +
         row % panel_rows_ * scale_bytes_;
}

std::byte* PanelWeights::FirstUnit(int64_t row, int64_t block) const {
  const int64_t before = (block / matrix_.group_blocks + 1) * scale_bytes_ + block * block_bytes_;
  return storage_.get() + row / panel_rows_ * matrix_.panel_bytes + before * panel_rows_ +
         row % panel_rows_ * unit_bytes_;
}

void PanelWeights::PackRow(const QuantMatrix& source, int64_t row) {
  for (int64_t group = 0; group < source.groups(); ++group) {
    std::memcpy(Scale(row, group), &source.scales(row)[group], sizeof(uint16_t));
  }
  const auto copy_units = UnitCopier(unit_bytes_);
  for (int64_t block = 0; block < matrix_.blocks; ++block) {
    const std::span<const std::byte> rest = source.codes(row).subspan(block * block_bytes_);
    BlockCodes codes{};
    std::copy_n(rest.begin(), std::min(std::ssize(rest), block_bytes_), codes.begin());
    if (format().codec == Codec::kInt4) ReorderNibbles(codes, InterleaveNibbles);
    copy_units(codes.data(), unit_bytes_, FirstUnit(row, block), unit_bytes_ * panel_rows_,
               block_bytes_ / unit_bytes_);
  }
}

void PanelWeights::DecodeRow(int64_t row, bool accumulate, float* output) const {
  const CodecInfo& codec = InfoOf(format().codec);
  const auto copy_units = UnitCopier(unit_bytes_);
  for (int64_t block = 0; block < matrix_.blocks; ++block) {
    BlockCodes codes;
    copy_units(FirstUnit(row, block), unit_bytes_ * panel_rows_, codes.data(), unit_bytes_,
               block_bytes_ / unit_bytes_);
    if (codec.codec == Codec::kInt4) ReorderNibbles(codes, SeparateNibbles);
    uint16_t scale_bits = FloatToF16(1);
    std::memcpy(&scale_bits, Scale(row, block / matrix_.group_blocks), scale_bytes_);
    const float scale = F16ToFloat(scale_bits);

    std::array<float, kBlockColumns> values;
    codec.decode_run(codes.data(), values);
    const int64_t count = std::min<int64_t>(kBlockColumns, columns() - block * kBlockColumns);
    for (int64_t i = 0; i < count; ++i, ++output) {
      const float weight = values[i] * scale * matrix_.row_factors[row];
      *output = accumulate ? *output + weight : weight;
    }
  }
}

}  // namespace bitsift::cpu
