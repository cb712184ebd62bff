// The commands that load a model. Each takes its flags as plain, checked values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "clients/cpp/commands.h"
#include "server/api/listen_address.h"
#include "server/cli/model_flags.h"

namespace bitsift {

struct ServeFlags {
  ModelFlags model;
  std::string program;  // how this program was called, for the calls that it suggests
  ListenAddress grpc = *ListenAddress::Parse(kDefaultGrpcAddress);
  std::string name;                          // empty: the Hugging Face name, or the folder's
  std::optional<std::string> chat_template;  // a path
  int context = 0;  // this and the two memory settings: 0 as in ModelOptions
  int max_batch = 64;
  int max_queue = 256;
  int64_t kv_cache_mb = 0;
  double memory_fraction = 0;
  double grace_seconds = 25;  // Kubernetes kills after 30
};

// Serves until SIGINT or SIGTERM, which is success, or until the device fails.
absl::Status RunServe(const ServeFlags& flags);

struct BenchFlags {
  ModelFlags model;
  int prompt_tokens = 512;
  int new_tokens = 128;
  int streams = 1;
  int repeat = 3;
  std::optional<int64_t> weight_bits;
  bool json = false;
};

absl::Status RunBench(const BenchFlags& flags);

struct EvalFlags {
  static constexpr int kUsualContext = 2048;

  ModelFlags model;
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
  ModelFlags model;
  bool json = false;
};

absl::Status RunInspect(const InspectFlags& flags);

}  // namespace bitsift
