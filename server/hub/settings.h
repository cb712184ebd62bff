#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace bitsift::hub {

// What the environment says about the hub, in huggingface_hub's variables.
struct HubSettings {
  static absl::StatusOr<HubSettings> FromEnvironment();

  std::string endpoint;  // With no slash at the end.
  // Empty if there is no token. A malformed token is an error here, so that it fails only requests,
  // and a cached model still loads.
  absl::StatusOr<std::string> token = "";
  std::string why_no_token;  // Set if the user may have a token that is not sent.
  std::string ca_file;
  std::string ca_folder;
  std::filesystem::path cache;
  bool uses_symlinks = true;
  std::string offline_variable;          // The variable that forbids requests, if one does.
  std::chrono::seconds stall_timeout{};  // HF_HUB_DOWNLOAD_TIMEOUT: the longest silence.
  // HF_HUB_ETAG_TIMEOUT: for a response that a cached model can do without.
  std::chrono::milliseconds etag_timeout{};
  // The most that one request asks for. The hub's store refuses to send 50 GB at once.
  int64_t range_bytes = int64_t{8} << 30;
};

// XDG_CACHE_HOME, or else ~/.cache.
std::filesystem::path UserCacheFolder();

}  // namespace bitsift::hub
