#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "server/engine/engine.h"

namespace bitsift::eval {

struct BenchmarkOptions {
  int prompt_tokens = 512;  // of each stream
  int new_tokens = 128;     // of each stream
  int streams = 1;
  int repeat = 3;            // timed runs, after a warm-up
  bool decode_only = false;  // reads one set of prompts, untimed, for all the runs
  std::optional<int64_t> weight_bits;
  Progress progress;
};

// Tokens a second, over all streams.
struct Throughput {
  double median = 0;
  std::vector<double> runs;
};

struct BenchmarkResult {
  Throughput prefill;  // no runs with `decode_only`
  Throughput decode;
  int decode_start = 0;               // the position of the first token that is decoded
  int64_t weight_bytes_per_step = 0;  // that decoding needs
};

// Times an otherwise idle engine on new random prompts. Prefill and decode are separate passes, so
// no step holds both. Options that do not fit the engine's context, batch or KV cache all at once
// are INVALID_ARGUMENT.
absl::StatusOr<BenchmarkResult> RunBenchmark(engine::Engine& engine,
                                             const BenchmarkOptions& options);

}  // namespace bitsift::eval
