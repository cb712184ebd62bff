// Chooses how each layer keeps its keys and values, from a sample of them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/model/checks/probe.h"

namespace bitsift::model {

struct KvFormat {
  KvType type = KvType::kF16;
  // As KeySmoothing has them, or empty.
  std::vector<float> means;
  std::vector<float> scales;
};

// Whether f16 holds the layer's keys and values as they are, with room to spare.
bool TakesPlainF16(const AttentionSample& sample);

// Smooths the keys, and takes the first of fp8, int8, f16 and f32, from `wanted` on, whose rounding
// is harmless.
KvFormat ChooseKvFormat(const AttentionSample& sample, KvType wanted);

// The same from the type of `format` on, and with its smoothing, for another layer that reads the
// same cache.
KvFormat WidenKvFormat(const AttentionSample& sample, const KvFormat& format);

// For the log: which layers do not have the wanted type, if any.
std::optional<std::string> DescribeExceptions(std::span<const KvFormat> layers, KvType wanted);

}  // namespace bitsift::model
