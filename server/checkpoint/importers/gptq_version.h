// Whether a GPTQ checkpoint stores its zero points as they are (v2) or less 1 (v1). Tools have
// mislabelled both versions, but weights are about as often negative as positive, so true zero
// points average the middle of their range.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace bitsift::checkpoint {

enum class GptqVersion { kV1 = 1, kV2 = 2 };

// What the stored zero points of one module say of the version.
struct ZeroPointSummary {
  static ZeroPointSummary Of(std::span<const uint8_t> stored, int bits);

  int bits = 0;
  bool symmetric = false;     // every zero point is 2^(bits - 1), in one version or the other
  bool has_all_ones = false;  // a field of all ones, which in v1 is a zero point of 0
  int64_t count = 0;          // how many zero points `offset` is the mean of
  double offset = 0;          // their mean less the mean that v2 would have, so about -1 in v1
  double variance = 0;        // of `offset`, if the zero points were independent
};

// The version of a whole checkpoint. It is INVALID_ARGUMENT if the zero points neither bear out
// the label nor clearly show the other version.
absl::StatusOr<GptqVersion> FindGptqVersion(std::span<const ZeroPointSummary> modules,
                                            GptqVersion label);

}  // namespace bitsift::checkpoint
