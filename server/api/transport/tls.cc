#include "server/api/transport/tls.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::api {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Without it, OpenSSL would ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Owned<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// Also reads the others, since gRPC would stop at a damaged one without a word.
absl::StatusOr<Owned<X509>> FirstCertificate(const std::string& pem, const std::string& path) {
  const Owned<BIO> reader = Reader(pem);
  const auto next = [&reader] {
    return Owned<X509>(PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr), X509_free);
  };
  Owned<X509> first = next();
  if (first == nullptr) {
    return Invalid("%s: expected a certificate in PEM, from \"-----BEGIN CERTIFICATE-----\"", path);
  }
  const std::vector<absl::string_view> pieces = absl::StrSplit(pem, "BEGIN CERTIFICATE-");
  for (size_t number = 2; number < pieces.size(); ++number) {
    if (next() == nullptr) return Invalid("%s: certificate %d is damaged", path, number);
  }
  return first;
}

}  // namespace

absl::StatusOr<Tls> Tls::Read(const std::string& certificate, const std::string& key,
                              const std::string& client_authorities) {
  Tls tls;
  ASSIGN_OR_RETURN(tls.certificate, ReadTextFile(certificate));
  ASSIGN_OR_RETURN(tls.key, ReadTextFile(key));
  ASSIGN_OR_RETURN(const Owned<X509> own, FirstCertificate(tls.certificate, certificate));
  const Owned<EVP_PKEY> private_key(
      PEM_read_bio_PrivateKey(Reader(tls.key).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  if (private_key == nullptr) {
    return Invalid("%s: expected a private key in PEM, with no password", key);
  }
  if (X509_check_private_key(own.get(), private_key.get()) != 1) {
    return Invalid("%s is not the key of the first certificate in %s", key, certificate);
  }
  if (client_authorities.empty()) return tls;
  ASSIGN_OR_RETURN(tls.client_authorities, ReadTextFile(client_authorities));
  RETURN_IF_ERROR(FirstCertificate(tls.client_authorities, client_authorities).status());
  return tls;
}

}  // namespace bitsift::api
