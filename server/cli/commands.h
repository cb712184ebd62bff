// The commands that load a model to examine it. Each takes its flags as plain, checked values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {

struct BenchFlags {
  serving::LoadSettings model;
  std::optional<std::string> text;  // a path
  int prompt_tokens = 512;
  int new_tokens = 128;
  int streams = 1;
  int repeat = 3;
  bool decode_only = false;
  std::optional<int64_t> weight_bits;
  bool json = false;
};

absl::Status RunBench(const BenchFlags& flags);

struct EvalFlags {
  static constexpr int kUsualContext = 2048;

  serving::LoadSettings model;
  std::string text;  // a path
  int context = 0;   // 0: kUsualContext, or a model's own if that is shorter
  int windows = 0;   // 0: all
  std::optional<std::string> baseline;
  std::optional<int64_t> weight_bits;
  bool check_head = false;
  bool json = false;
};

absl::Status RunEval(const EvalFlags& flags);

struct InspectFlags {
  serving::LoadSettings model = {.speculation = model::Speculation::kAuto};
  int context = 0;  // these four as `serve` takes them, and 0 if they are not given
  int max_batch = 0;
  int kv_cache_mb = 0;
  double memory_fraction = 0;
  double memory_mb = 0;  // 0: what the device has free
  bool json = false;
};

absl::Status RunInspect(const InspectFlags& flags);

}  // namespace bitsift::cli
