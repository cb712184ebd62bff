#include "server/eval/benchmark.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <utility>

#include "base/status.h"
#include "kernels/random.h"

namespace bitsift::eval {
namespace {

using Prompts = std::vector<std::vector<int32_t>>;

// The position at which the decode pass starts. It is a page boundary, so that all before it comes
// from the prefix cache, and even the pass's first step runs one token for each stream.
int DecodeStart(const BenchmarkOptions& options, int context) {
  return std::min(options.prompt_tokens, context - options.new_tokens - 1) / kPageTokens *
         kPageTokens;
}

absl::Status CheckOptions(const BenchmarkOptions& options, const model::StepLimits& limits) {
  for (const auto& [name, value] : {std::pair("prompt tokens", options.prompt_tokens),
                                    {"new tokens", options.new_tokens},
                                    {"streams", options.streams},
                                    {"runs", options.repeat}}) {
    if (value < 1) return Invalid("the number of %s must be at least 1, but is %d", name, value);
  }
  if (options.prompt_tokens > limits.context - options.new_tokens) {
    return Invalid("%d prompt tokens and %d new ones do not fit a context of %d",
                   options.prompt_tokens, options.new_tokens, limits.context);
  }
  if (options.streams > limits.sequences) {
    return Invalid("%d streams do not fit a batch of %d", options.streams, limits.sequences);
  }
  const int64_t pages =
      model::PagesForContext(limits.groups, options.prompt_tokens + options.new_tokens);
  if (options.streams * pages > limits.pages) {
    return Invalid("%d streams of %d pages each do not fit a KV cache of %d pages", options.streams,
                   pages, limits.pages);
  }
  return absl::OkStatus();
}

// The first `length` tokens of each stream's endless prompt, in one run.
Prompts PromptsOf(const BenchmarkOptions& options, int64_t run, int length, int vocabulary) {
  Prompts prompts(options.streams, std::vector<int32_t>(length));
  for (int stream = 0; stream < options.streams; ++stream) {
    const int64_t index = run * options.streams + stream;
    for (int i = 0; i < length; ++i) {
      prompts[stream][i] =
          options.text.empty()
              ? static_cast<int32_t>(RandomBits(index, i) % vocabulary)
              : options.text[(index * (options.prompt_tokens + 1) + i) % options.text.size()];
    }
  }
  return prompts;
}

// No two streams or runs on one engine share a tenant, so none finds another's prompt in the cache.
engine::Tenant TenantOf(uint64_t seed, uint64_t stream) {
  return std::bit_cast<engine::Tenant>(std::array<uint64_t, 4>{seed, stream});
}

// Runs all the prompts at once, and returns how many seconds that took. Each must find `cached`
// tokens in the prefix cache.
absl::StatusOr<double> TimePass(engine::Engine& engine, Prompts prompts, uint64_t seed, int cached,
                                int new_tokens, std::optional<int64_t> weight_bits) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<engine::Reply> replies;
  for (std::vector<int32_t>& prompt : prompts) {
    ASSIGN_OR_RETURN(engine::Reply reply,
                     engine.Submit({.input = std::move(prompt),
                                    .max_tokens = new_tokens,
                                    .sampling = {.values = {{"temperature", 0}}},
                                    .ignore_eos = true,
                                    .weight_bits = weight_bits,
                                    .tenant = TenantOf(seed, replies.size())}));
    replies.push_back(std::move(reply));
  }
  for (engine::Reply& reply : replies) {
    const engine::Output output = reply.WaitUntilFinished();
    RETURN_IF_ERROR(output.status);
    if (output.usage.cached_tokens >= cached) continue;
    return absl::ResourceExhaustedError(
        "the KV cache evicted a prompt before its reply, so decoding cannot be timed alone: use "
        "fewer streams or tokens");
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace

absl::StatusOr<BenchmarkResult> RunBenchmark(engine::Engine& engine,
                                             const BenchmarkOptions& options) {
  const model::StepLimits& limits = engine.limits();
  RETURN_IF_ERROR(CheckOptions(options, limits));

  BenchmarkResult result{.decode_start = DecodeStart(options, limits.context)};
  const int64_t runs = int64_t{options.repeat} + 1;
  uint64_t seed = 0;
  int64_t prompt_set = 0;
  const auto time_pass = [&](int length, int cached, int new_tokens) {
    return TimePass(engine, PromptsOf(options, prompt_set, length, limits.vocabulary), seed, cached,
                    new_tokens, options.weight_bits);
  };
  for (int64_t run = 0; run < runs; ++run) {
    if (options.progress) options.progress("Benchmarking", run, runs);
    const bool warm_up = run == 0;
    if (warm_up || !options.decode_only) {
      seed = engine.stats().steps;
      prompt_set = run;
      ASSIGN_OR_RETURN(const double prefill, time_pass(options.prompt_tokens, 0, 1));
      if (!warm_up)
        result.prefill.runs.push_back(options.prompt_tokens / prefill * options.streams);
    }
    // A recurrent state is cached only where a run has ended.
    if (model::RecurrentPages(limits.groups) > 0 && result.decode_start > 0 &&
        result.decode_start != options.prompt_tokens && (warm_up || !options.decode_only)) {
      RETURN_IF_ERROR(time_pass(result.decode_start, 0, 1).status());
    }
    const engine::EngineStats before = engine.stats();
    ASSIGN_OR_RETURN(const double decode,
                     time_pass(result.decode_start + 1, result.decode_start, options.new_tokens));
    if (!warm_up) result.decode.runs.push_back(options.new_tokens / decode * options.streams);
    const engine::EngineStats after = engine.stats();
    if (!warm_up) {
      result.draft_tokens += after.draft_tokens - before.draft_tokens;
      result.accepted_draft_tokens += after.accepted_draft_tokens - before.accepted_draft_tokens;
    }
    result.weight_bytes_per_step =
        (after.decoded_bytes - before.decoded_bytes) / (after.steps - before.steps);
  }
  if (options.progress) options.progress("Benchmarking", runs, runs);
  if (!options.decode_only) result.prefill.median = Median(result.prefill.runs);
  result.decode.median = Median(result.decode.runs);
  return result;
}

}  // namespace bitsift::eval
