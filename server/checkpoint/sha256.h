#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

struct evp_md_ctx_st;

namespace bitsift {

class Sha256 {
 public:
  Sha256();

  void Add(std::span<const std::byte> bytes);
  std::string Finish() &&;  // in hexadecimal

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Keeps little of the file in memory at a time.
absl::StatusOr<std::string> Sha256Of(const std::filesystem::path& path);

}  // namespace bitsift
