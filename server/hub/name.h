#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bitsift::hub {

// A model on the hub. All parts are safe to use in a path.
struct HubName {
  // Parses "[owner/]name[:tag][@revision]". The tag may also come last.
  static std::optional<HubName> Parse(std::string_view text);

  std::string repository;
  std::string revision;  // A branch, a tag, "refs/pr/N" or a commit.
  std::string tag;       // Picks a GGUF file, as Q4_K_M does. Empty for a safetensors model.
};

// Whether `text` is the full SHA-1 hash of a Git commit, or of any other object.
bool IsCommit(std::string_view text);

// Whether `text` is a SHA-256 digest in hexadecimal.
bool IsSha256(std::string_view text);

}  // namespace bitsift::hub
