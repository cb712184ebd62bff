#include "server/model/families/config/recurrent_config.h"

#include <limits>
#include <nlohmann/json.hpp>

namespace bitsift::model {
namespace {

// JSON has no infinity, so some files have a number past the range of a float in its place.
bool IsNoLimit(const Json& limits) {
  if (!limits.is_array() || limits.size() != 2 || limits[0] != 0) return false;
  if (limits[1].is_number()) return limits[1].get<double>() >= std::numeric_limits<float>::max();
  return limits[1] == Json{{"__float__", "Infinity"}};
}

}  // namespace

absl::StatusOr<RecurrenceShape> ReadRecurrence(const Json& config, const RecurrenceKeys& keys) {
  constexpr int kMaxValueSize = 1024;
  RecurrenceShape shape;
  ASSIGN_OR_RETURN(shape.heads, GetSize(config, keys.heads, kMaxHeads));
  ASSIGN_OR_RETURN(shape.key_heads, GetSize(config, keys.key_heads, kMaxHeads));
  ASSIGN_OR_RETURN(shape.key_size,
                   GetMultiple(config, keys.key_size, kHeadSizeQuantum, kMaxRecurrentKeySize));
  ASSIGN_OR_RETURN(shape.value_size,
                   GetMultiple(config, keys.value_size, kHeadSizeQuantum, kMaxValueSize));
  if (shape.heads % shape.key_heads != 0) {
    return Invalid("\"%s\", which is %d, must be a multiple of \"%s\", which is %d", keys.heads.key,
                   shape.heads, keys.key_heads.key, shape.key_heads);
  }
  return shape;
}

absl::StatusOr<int> ReadTaps(const Json& config, const Setting<int64_t>& setting) {
  ASSIGN_OR_RETURN(const int64_t taps, Get<int64_t>(config, setting));
  if (taps >= 2 && taps <= kMaxConvTaps) return taps;
  return Unsupported("\"%s\" must be from 2 to %d, but is %d", setting.key, kMaxConvTaps, taps);
}

absl::StatusOr<Mamba2Spec> ReadMamba2(const Json& config, const Mamba2Keys& keys,
                                      const Mamba2Spec::Names& names) {
  // `transformers` follows any other limit in a prompt, and ignores it in a reply.
  for (const char* key : {"time_step_limit", "mamba_dt_limit"}) {
    const Json* limits = FindMember(config, key);
    if (limits == nullptr || IsNoLimit(*limits)) continue;
    return Unsupported("\"%s\" is %.60s, but only [0, Infinity] is supported", key, limits->dump());
  }
  Mamba2Spec mamba{.names = names};
  ASSIGN_OR_RETURN(mamba.shape, ReadRecurrence(config, keys.recurrence));
  ASSIGN_OR_RETURN(mamba.taps, ReadTaps(config, keys.taps));
  ASSIGN_OR_RETURN(mamba.convolution_bias, Get<bool>(config, keys.convolution_bias));
  ASSIGN_OR_RETURN(mamba.bias, Get<bool>(config, keys.bias));
  return mamba;
}

}  // namespace bitsift::model
