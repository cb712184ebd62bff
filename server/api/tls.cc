#include "server/api/tls.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "base/status.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Without it, OpenSSL would ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Owned<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

absl::StatusOr<Owned<X509>> FirstCertificate(const std::string& pem, const std::string& path) {
  Owned<X509> certificate(PEM_read_bio_X509(Reader(pem).get(), nullptr, NoPassword, nullptr),
                          X509_free);
  if (certificate != nullptr) return certificate;
  return Invalid("%s: expected a certificate in PEM, from \"-----BEGIN CERTIFICATE-----\"", path);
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

}  // namespace bitsift
