#include "server/model/heads/scan_policy.h"

#include <algorithm>

namespace bitsift::model {
namespace {

// A scan reads 53% of the head's bytes, and its bounds 6% again. Scattered rows cost more than a
// stream does, so it stops paying before it has rescored the other 41%.
constexpr double kBreakEvenShare = 0.3;
constexpr double kNewestWeight = 1.0 / 16;
// Other text may pay again. Trying this seldom costs under 1% of the head's time.
constexpr int kRefusalsBeforeRetry = 128;

}  // namespace

bool ScanPolicy::ShouldScan(Scan scan) {
  if (scan.samples > kMostScannedSamples) return false;
  History& history = histories_[scan.top_k ? 1 : 0];
  if (scan.samples * history.share >= kBreakEvenShare && ++history.refusals < kRefusalsBeforeRetry)
    return false;
  history.refusals = 0;
  return true;
}

void ScanPolicy::Record(Scan scan, int64_t rows_read) {
  const double share = std::min(static_cast<double>(rows_read) / scan.samples / vocabulary_, 1.0);
  History& history = histories_[scan.top_k ? 1 : 0];
  history.share += kNewestWeight * (share - history.share);
}

}  // namespace bitsift::model
