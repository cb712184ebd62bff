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
  static absl::StatusOr<std::unique_ptr<Weights>> Pack(const QuantMatrix& source, int panel_rows,
                                                       WeightArena& arena, ThreadPool& pool);

  const PanelMatrix& matrix() const { return matrix_; }
  int64_t panels() const { return CeilDiv(rows(), panel_rows_); }

  // Writes the row's weights to `output`, or adds them to it.
  void DecodeRow(int64_t row, bool accumulate, float* output) const;

 private:
  PanelWeights(const QuantMatrix& source, int panel_rows);

  void PackRow(const QuantMatrix& source, int64_t row);
  std::byte* Scale(int64_t row, int64_t group) const;
  std::byte* FirstUnit(int64_t row, int64_t block) const;

  int64_t panel_rows_;
  int64_t unit_bytes_;
  int64_t block_bytes_;  // of one row
  int64_t scale_bytes_;  // of one row
  PanelMatrix matrix_;
  std::shared_ptr<std::byte> storage_;
};

}  // namespace bitsift::cpu
