#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace bitsift {

// What the environment says about the hub, in huggingface_hub's variables.
struct HubSettings {
  static absl::StatusOr<HubSettings> FromEnvironment();

  std::string endpoint;  // With no slash at the end.
  std::string token;     // Empty if there is none.
  std::filesystem::path cache;
  bool offline = false;
  std::chrono::seconds stall_limit{};
};

}  // namespace bitsift
