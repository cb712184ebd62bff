// Weights in the order that the CPU kernels read. PanelMatrix describes it.
#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "kernels/backend.h"
#include "kernels/cpu/kernels.h"

namespace bitsift::cpu {

// Hands out memory from large slabs of huge pages. A step streams through all the weights, and with
// small pages it would miss the TLB every 4 KiB. A slab lives as long as a piece of it does.
class WeightArena {
 public:
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t bytes);

 private:
  std::shared_ptr<std::byte> slab_;
  int64_t used_ = 0;
  int64_t size_ = 0;
};

class PanelWeights final : public Weights {
 public:
  static absl::StatusOr<std::unique_ptr<Weights>> Pack(std::span<const QuantMatrix* const> slices,
                                                       int panel_rows, WeightArena& arena,
                                                       ThreadPool& pool);

  static const PanelWeights& Of(const Weights* weights) {
    return *static_cast<const PanelWeights*>(weights);
  }

  const PanelMatrix& matrix() const { return matrix_; }

  // As QuantMatrix::DecodeRow.
  void DecodeRow(int slice, int64_t row, std::span<float> values, Precision precision) const;

 private:
  using BlockCodes = std::array<uint32_t, kBlockColumns>;

  // Where one row's share of one block lies. Its next unit is `panel_rows_` units on.
  struct Place {
    std::byte* units;
    std::byte* lower_units;
  };

  PanelWeights(std::span<const QuantMatrix* const> slices, int panel_rows);

  Place PlaceOf(int slice, int64_t row, int64_t block) const;
  std::byte* ScalePackOf(int slice, int64_t row) const;
  void PackRow(const QuantMatrix& source, int slice, int64_t row);
  void WriteCodes(const BlockCodes& codes, const Place& place) const;
  BlockCodes ReadCodes(const Place& place, Precision precision) const;

  int64_t panel_rows_;
  int bits_;  // of a code, in the first stream
  bool has_planes_;
  PanelMatrix matrix_;
  std::shared_ptr<std::byte> storage_;
};

}  // namespace bitsift::cpu
