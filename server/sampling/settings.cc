#include "server/sampling/settings.h"

#include <algorithm>
#include <string>

#include "base/refusal.h"
#include "base/status.h"

namespace bitsift::sampling {

double SettingInfo::Get(const SamplingSettings& settings) const {
  return std::visit([&settings](auto field) -> double { return settings.*field; }, member);
}

void SettingInfo::Set(SamplingSettings& settings, double value) const {
  if (is_integer()) {
    settings.*std::get<int32_t SamplingSettings::*>(member) =
        static_cast<int32_t>(std::min<double>(value, INT32_MAX));
  } else {
    settings.*std::get<float SamplingSettings::*>(member) = static_cast<float>(value);
  }
}

absl::Status SettingInfo::Check(double value) const {
  if (value >= least && value <= most) return absl::OkStatus();
  const std::string range =
      most == kUnbounded
          ? absl::StrFormat("%sat least %g", is_integer() ? "" : "finite and ", least)
          : absl::StrFormat("from %g to %g", least, most);
  const std::string shown =
      is_integer() ? absl::StrFormat("%.0f", value) : absl::StrFormat("%g", value);
  return WithReason(Invalid("%s must be %s, but is %s", name, range, shown), reason::kInvalidValue,
                    name);
}

bool NeedsAllLogits(const SamplingSettings& settings) {
  return std::ranges::any_of(kSettings, [&settings](const SettingInfo& setting) {
    return setting.effect != SettingInfo::Effect::kShapesDraw &&
           setting.Get(settings) != setting.Get({});
  });
}

bool SettingValues::AsksToSample() const {
  return std::ranges::any_of(kSettings, [this](const SettingInfo& setting) {
    return setting.effect == SettingInfo::Effect::kShapesDraw && (*this)[setting].has_value();
  });
}

}  // namespace bitsift::sampling
