#include "base/system/sha256.h"

#include <openssl/evp.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "base/system/mapped_file.h"

namespace bitsift {

Hasher::Hasher(const char* algorithm) : context_(EVP_MD_CTX_new(), &EVP_MD_CTX_free) {
  EVP_DigestInit(context_.get(), EVP_get_digestbyname(algorithm));
}

void Hasher::Add(std::span<const std::byte> bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string Hasher::Finish() && {
  std::string digest(EVP_MD_CTX_get_size(context_.get()), '\0');
  EVP_DigestFinal(context_.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

absl::StatusOr<std::string> DigestOf(const char* algorithm, std::string_view prefix,
                                     const std::filesystem::path& path) {
  constexpr size_t kSliceBytes = size_t{4} << 20;
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  Hasher hash(algorithm);
  hash.Add(std::as_bytes(std::span(prefix)));
  for (std::span<const std::byte> rest = file.bytes(); !rest.empty();) {
    const std::span<const std::byte> slice = rest.first(std::min(rest.size(), kSliceBytes));
    hash.Add(slice);
    file.Evict(slice);
    rest = rest.subspan(slice.size());
  }
  return std::move(hash).Finish();
}

}  // namespace bitsift
