#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/system/log.h"
#include "clients/cpp/commands.h"
#include "server/api/transport/listen_address.h"
#include "server/serving/browser_guard.h"
#include "server/serving/calls/live_calls.h"
#include "server/serving/models/loading.h"

namespace bitsift::cli {

inline constexpr const char* kDefaultHttpAddress = "127.0.0.1:8000";

struct HttpFlag {
  std::optional<api::ListenAddress> address = *api::ListenAddress::Parse(kDefaultHttpAddress);
  bool given = false;  // If not, a server does without HTTP where the port is taken.
};

struct KeyFlags {
  std::optional<std::string> keys;
  std::optional<std::string> file;
};

struct SecurityFlags {
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_client_authorities;
  KeyFlags user;
  KeyFlags admin;
  serving::NameSet origins;
  serving::NameSet hosts;
};

struct ServeFlags {
  std::vector<std::string> models;  // each MODEL or NAME=MODEL
  serving::LoadSettings model = {.speculation = model::Speculation::kAuto};  // for all of them
  std::string program;  // how this program was called, for the calls that it suggests
  std::string name;     // empty: the Hugging Face name, or the folder's
  std::optional<std::string> chat_template;  // a path
  int context = 0;  // this and the two memory settings: 0 as in ModelOptions
  int kv_cache_mb = 0;
  double memory_fraction = 0;

  api::ListenAddress grpc = *api::ListenAddress::Parse(kDefaultGrpcAddress);
  HttpFlag http;
  bool compression = true;
  SecurityFlags security;
  std::string admin_folder;
  LogOptions log;
  std::vector<std::string> unknown_variables;  // that start as ours do

  int max_batch = 64;
  int max_queue = 256;
  int max_streams = serving::CallLimits().calls;
  // About 100,000 tokens, and well within the 4 MiB that most clients take in one message.
  int max_unread_kb = 1024;
  int stream_interval_ms = 20;  // a message costs the two ends about 0.4 ms when caches are cold
  double stream_keep_alive_seconds = 15;  // Proxies commonly drop a connection after 30 or 60.
  double step_timeout_seconds = 300;
  double drain_delay_seconds = 0;
  double grace_seconds = 25;  // Kubernetes kills after 30
};

// Serves until SIGINT or SIGTERM, which is success, or until the device fails. An error that is in
// the log already has no message.
absl::Status RunServe(const ServeFlags& flags);

}  // namespace bitsift::cli
