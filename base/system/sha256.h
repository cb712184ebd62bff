#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct evp_md_ctx_st;

namespace bitsift {

class Hasher {
 public:
  // `algorithm` is a digest's name in OpenSSL, such as "SHA1".
  explicit Hasher(const char* algorithm);

  void Add(std::span<const std::byte> bytes);
  std::string Finish() &&;  // in hexadecimal

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

class Sha256 : public Hasher {
 public:
  Sha256() : Hasher("SHA256") {}
};

// The digest of `prefix` and then a file. Keeps little of the file in memory at a time.
absl::StatusOr<std::string> DigestOf(const char* algorithm, std::string_view prefix,
                                     const std::filesystem::path& path);

inline absl::StatusOr<std::string> Sha256Of(const std::filesystem::path& path) {
  return DigestOf("SHA256", "", path);
}

}  // namespace bitsift
