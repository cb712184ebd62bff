#include "server/model/heads/scan_policy.h"

#include <algorithm>

namespace bitsift::model {
namespace {

// The bounds read the scales again, which are a ninth of what the scan read.
constexpr double kScanWithBounds = 10.0 / 9;
// Scattered rows cost this much more than a stream does.
constexpr double kScatteredCost = 1.37;
constexpr double kNewestWeight = 1.0 / 16;
// Other text may pay again. Trying this seldom costs under 1% of the head's time.
constexpr int kRefusalsBeforeRetry = 128;

}  // namespace

ScanPolicy::ScanPolicy(int vocabulary, double scanned_share)
    : vocabulary_(vocabulary),
      break_even_share_((1 - kScanWithBounds * scanned_share) / kScatteredCost) {}

bool ScanPolicy::ShouldScan(Scan scan) {
  if (scan.samples > kMostScannedSamples) return false;
  History& history = histories_[scan.top_k ? 1 : 0];
  if (scan.samples * history.share >= break_even_share_ &&
      ++history.refusals < kRefusalsBeforeRetry)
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
