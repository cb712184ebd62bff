// Decides when the selective head is worth using. It gives the whole head's token either way, so
// the choice may follow the batch and what earlier steps cost.
#pragma once

#include <array>
#include <cstdint>

namespace bitsift::model {

// In a larger batch, arithmetic limits the head and not bytes, and each sample rescores other rows.
inline constexpr int kMostScannedSamples = 4;

// The samples of a step that scan the head's upper plane, or its copy.
struct Scan {
  int samples = 0;
  bool top_k = false;  // one of them needs more than the best token, and so far more rows
};

class ScanPolicy {
 public:
  // `scanned_share` is the size of what a scan reads, over that of the head.
  ScanPolicy(int vocabulary, double scanned_share);

  bool ShouldScan(Scan scan);

  // Takes RescoreOp::rows_read for a step that scanned.
  void Record(Scan scan, int64_t rows_read);

 private:
  struct History {
    double share = 0;  // of the head that a sample rescores, as a moving average
    int refusals = 0;
  };

  int vocabulary_;
  double break_even_share_;           // of the head: a step that rescores more gains nothing
  std::array<History, 2> histories_;  // by Scan::top_k
};

}  // namespace bitsift::model
