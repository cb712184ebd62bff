#include "server/checkpoint/importers/gptq_version.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

using Summaries = std::vector<ZeroPointSummary>;

// How far an offset may lie from a version's and still show it. Trained weights are skewed to one
// sign by about a thousandth of their range: 0.02 steps at 4 bits, but 0.3 at 8.
constexpr double kMaxSkew = 1.0 / 3;
constexpr double kStandardErrors = 3;

double DistanceTo(GptqVersion version, double offset) {
  return std::abs(version == GptqVersion::kV1 ? offset + 1 : offset);
}

GptqVersion OtherThan(GptqVersion version) {
  return version == GptqVersion::kV1 ? GptqVersion::kV2 : GptqVersion::kV1;
}

double MedianOffset(Summaries modules) {
  std::ranges::sort(modules, {}, &ZeroPointSummary::offset);
  return (modules[(modules.size() - 1) / 2].offset + modules[modules.size() / 2].offset) / 2;
}

absl::Status NotClear(const Summaries& modules, GptqVersion label) {
  const auto [least, most] = std::ranges::minmax(modules, {}, &ZeroPointSummary::offset);
  return Invalid(
      "the GPTQ zero points are labelled v%d, but do not clearly fit v1 or v2: a module's should "
      "average 1 below the middle of their range in v1, and the middle in v2, but they are from "
      "%+.2f to %+.2f off it, with a median of %+.2f. Quantize the model again",
      static_cast<int>(label), least.offset, most.offset, MedianOffset(modules));
}

// Up to 4 bits, nearly every module shows the version by itself.
absl::StatusOr<GptqVersion> ByVote(const Summaries& modules, GptqVersion label) {
  for (const GptqVersion version : {label, OtherThan(label)}) {
    const int64_t votes = std::ranges::count_if(modules, [&](const ZeroPointSummary& module) {
      return DistanceTo(version, module.offset) <= kMaxSkew;
    });
    if (3 * votes > 2 * std::ssize(modules)) return version;
  }
  return NotClear(modules, label);
}

// At 8 bits one module may be skewed by several steps, so only all the modules together can
// outweigh the label.
absl::StatusOr<GptqVersion> ByMedian(const Summaries& modules, GptqVersion label) {
  const double median = MedianOffset(modules);
  double between = 0;
  double within = 0;
  for (const ZeroPointSummary& module : modules) {
    between += (module.offset - median) * (module.offset - median);
    within += module.variance;
  }
  const double standard_error = std::sqrt(std::max(between, within)) / std::ssize(modules);
  const double to_label = DistanceTo(label, median);
  const double to_other = DistanceTo(OtherThan(label), median);
  if (to_label <= std::max(to_other, kStandardErrors * standard_error)) return label;
  if (to_other <= kMaxSkew) return OtherThan(label);
  return NotClear(modules, label);
}

}  // namespace

ZeroPointSummary ZeroPointSummary::Of(std::span<const uint8_t> stored, int bits) {
  std::array<int64_t, 256> counts = {};
  for (const uint8_t zero : stored) ++counts[zero];
  const int top = (1 << bits) - 1;
  const int middle = 1 << (bits - 1);
  ZeroPointSummary summary{.bits = bits, .has_all_ones = counts[top] > 0};
  for (const int zero : {middle - 1, middle}) {
    if (counts[zero] != std::ssize(stored)) continue;
    summary.symmetric = true;
    summary.count = counts[zero];
    summary.offset = zero - middle;
    return summary;
  }

  // A group whose weights have one sign lies at an end of the range, or in v1 wraps around it, and
  // says nothing. But at 2 bits, half of v1's fields are 0.
  double squares = 0;
  for (int zero = bits > 2 ? 1 : 0; zero < top; ++zero) {
    const double offset = zero - top / 2.0;
    summary.count += counts[zero];
    summary.offset += counts[zero] * offset;
    squares += counts[zero] * offset * offset;
  }
  if (summary.count == 0) return summary;
  summary.offset /= summary.count;
  summary.variance = (squares / summary.count - summary.offset * summary.offset) / summary.count;
  return summary;
}

absl::StatusOr<GptqVersion> FindGptqVersion(std::span<const ZeroPointSummary> modules,
                                            GptqVersion label) {
  Summaries decisive;
  Summaries noisy;
  for (const ZeroPointSummary& module : modules) {
    if (module.count > 0)
      (module.symmetric || module.bits <= 4 ? decisive : noisy).push_back(module);
  }
  if (!decisive.empty()) return ByVote(decisive, label);
  if (!noisy.empty()) return ByMedian(noisy, label);
  if (modules.empty()) return label;
  return Invalid(
      "the GPTQ zero points all lie at the ends of their range, and so fit neither v1 nor v2");
}

}  // namespace bitsift::checkpoint
