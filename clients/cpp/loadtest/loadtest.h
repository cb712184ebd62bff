#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "clients/cpp/commands.h"
#include "clients/cpp/loadtest/sweep.h"

namespace bitsift {

struct LoadTestFlags {
  static constexpr int kMaxConcurrency = 65'536;
  static constexpr double kUsualSeconds = 10;
  static constexpr int kAllTurns = std::numeric_limits<int>::max();

  ReplyFlags reply;                // whom to ask, and the settings of every request
  std::optional<std::string> url;  // of an OpenAI-compatible API, to ask in place of `reply.server`
  std::string extra_body = "{}";

  int concurrency = 1;
  double rate = 0;  // 0: keep to `concurrency`, or in a sweep, pick the first rate
  // If both are 0: each prompt of the file once, or else kUsualSeconds.
  int64_t requests = 0;
  double duration = 0;
  int warmup = 4;
  double timeout = 300;
  int connections = 4;
  std::optional<uint64_t> seed;

  int prompt_tokens = 128;
  int new_tokens = 64;
  std::optional<std::string> prompts;  // a path
  bool raw = false;

  int turns = 0;  // if not 0, chats are replayed, and the load counts chats
  double think_time = 0;
  int system_tokens = 0;

  bool sweep = false;
  LatencyTarget target;
  int steps = SearchLimits().steps;
  std::optional<std::string> html;  // a path

  bool json = false;
};

// Prints the report. Then fails if a request did, if all were rejected, or if no rate of a sweep
// met the target.
absl::Status RunLoadTest(const LoadTestFlags& flags);

}  // namespace bitsift
