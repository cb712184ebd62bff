// Reading the sizes of the recurrent blocks.
#pragma once

#include "server/model/families/config/config_reader.h"
#include "server/model/spec/block_specs.h"

namespace bitsift::model {

struct RecurrenceKeys {
  Setting<int64_t> heads;
  Setting<int64_t> key_heads;
  Setting<int64_t> key_size;
  Setting<int64_t> value_size;
};

absl::StatusOr<RecurrenceShape> ReadRecurrence(const Json& config, const RecurrenceKeys& keys);

// The width of a convolution.
absl::StatusOr<int> ReadTaps(const Json& config, const Setting<int64_t>& setting);

struct Mamba2Keys {
  RecurrenceKeys recurrence;
  Setting<int64_t> taps;
  Setting<bool> convolution_bias;
  Setting<bool> bias;
};

absl::StatusOr<Mamba2Spec> ReadMamba2(const Json& config, const Mamba2Keys& keys,
                                      const Mamba2Spec::Names& names);

}  // namespace bitsift::model
