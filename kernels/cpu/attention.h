// Cuts attention into tiles for the threads.
#pragma once

#include <vector>

#include "kernels/cpu/workers.h"

namespace bitsift::cpu {

class TiledAttention {
 public:
  explicit TiledAttention(Workers& workers) : workers_(workers) {}

  absl::StatusOr<int64_t> Reserve(const Limits& limits);
  void Run(const AttentionOp& op);

 private:
  void ListTiles(const AttentionOp& op);
  void SplitLongTiles(const AttentionShape& shape);

  Workers& workers_;
  Buffer parts_;
  int64_t part_capacity_ = 0;
  std::vector<AttentionTile> tiles_;
  std::vector<AttentionTile> pieces_;  // the tiles, with one for each chunk of those that are split
};

}  // namespace bitsift::cpu
