#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/quantize/recipe.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {

struct QuantizeFlags {
  static constexpr int kUsualWindow = 512;
  static constexpr int kLongestWindow = 16384;

  serving::LoadSettings model;  // only its name, device and threads
  std::string output;
  quantizer::Method method = *quantizer::ParseMethod("default");
  quantizer::Recipe recipe;  // with no stages; what it sets overrides the method
  bool no_distill = false;
  std::string calibration;  // a path, or empty
  int calibration_tokens = 262144;
  int window = 0;         // 0: kUsualWindow, or the model's context if that is shorter
  std::string eval_text;  // a path; if it is empty, some of the calibration text is held out
  int eval_windows = 32;
  bool json = false;
};

absl::Status RunQuantize(const QuantizeFlags& flags);

}  // namespace bitsift::cli
