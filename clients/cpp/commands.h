// The commands that talk to a server.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace bitsift {

class Client;

inline constexpr const char* kDefaultGrpcAddress = "127.0.0.1:50051";

// How to be let in. Each of the three paths implies `tls`.
struct AccessFlags {
  std::string api_key;
  bool tls = false;
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;

  bool UsesTls() const { return tls || !tls_ca.empty() || !tls_cert.empty() || !tls_key.empty(); }
};

// Whom to ask, and how. All but `server`, `system` and `access` are the fields of
// v1::GenerateRequest and of its chat.
struct ReplyFlags {
  std::string server = kDefaultGrpcAddress;
  std::string model;
  std::optional<std::string> system;  // opens the conversation
  std::optional<int32_t> max_tokens;
  int32_t min_tokens = 0;
  int32_t priority = 0;
  std::map<std::string, std::optional<double>> sampling;  // by the name of the field
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int32_t> weight_bits;
  std::string reasoning_effort;
  std::optional<int32_t> thinking_budget;
  std::string template_variables;
  AccessFlags access;
};

struct GenerateFlags {
  ReplyFlags reply;
  std::string prompt;
  bool raw = false;  // otherwise the prompt is a user's message, if the model has a chat template
  bool logprobs = false;
  bool json = false;
};

// These two ask `local`, if it is not null, in place of the flags' server.

// Streams one reply to standard output.
absl::Status RunGenerate(const GenerateFlags& flags, const Client* local);

// Holds a conversation, a line of standard input a turn.
absl::Status RunChat(const ReplyFlags& flags, const Client* local);

struct HealthFlags {
  std::string server = kDefaultGrpcAddress;
  AccessFlags access;
  // Whether `server` is the one that these variables and this config file would start. The next two
  // are then its flags.
  bool is_own = false;
  std::string http = "127.0.0.1:8000";
  std::string tls_client_ca;
  bool live = false;
  double timeout = 2;  // seconds
};

// Succeeds if the server is ready, or with `live`, alive. It works in the server's own environment,
// where `access` holds the server's keys and certificate.
absl::Status RunHealth(const HealthFlags& flags);

struct ModelsFlags {
  std::string server = kDefaultGrpcAddress;
  AccessFlags access;
  bool json = false;
};

absl::Status RunModels(const ModelsFlags& flags);

// From `path` on, the fields of v1::LoadModelRequest.
struct LoadFlags {
  std::string server = kDefaultGrpcAddress;
  AccessFlags access;
  bool json = false;
  std::string path;
  std::string name;
  std::optional<std::string> quantize;
  std::optional<int32_t> context;
  std::optional<int32_t> kv_cache_mb;
};

absl::Status RunLoad(const LoadFlags& flags);

struct UnloadFlags {
  std::string server = kDefaultGrpcAddress;
  AccessFlags access;
  std::string name;
};

absl::Status RunUnload(const UnloadFlags& flags);

}  // namespace bitsift
