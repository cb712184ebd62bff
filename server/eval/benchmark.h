#pragma once

#include <optional>
#include <span>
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
  // Prompts are stretches of these tokens, which start again at their end. If empty, they are
  // random.
  std::span<const int32_t> text;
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
  // Totals of the timed decoding.
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;
};

// Times an otherwise idle engine on new prompts. Prefill and decode are separate passes, so
// no step holds both. Options that do not fit the engine's context, batch or KV cache all at once
// are INVALID_ARGUMENT.
absl::StatusOr<BenchmarkResult> RunBenchmark(engine::Engine& engine,
                                             const BenchmarkOptions& options);

}  // namespace bitsift::eval
