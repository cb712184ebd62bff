#include "server/api/transport/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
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

// Reads them all, since gRPC would stop at a damaged one without a word.
absl::StatusOr<std::vector<Owned<X509>>> ReadCertificates(const std::string& pem,
                                                          const std::string& path) {
  const Owned<BIO> reader = Reader(pem);
  const auto next = [&reader] {
    return Owned<X509>(PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr), X509_free);
  };
  std::vector<Owned<X509>> certificates;
  if (certificates.emplace_back(next()) == nullptr) {
    return Invalid("%s: expected a certificate in PEM, from \"-----BEGIN CERTIFICATE-----\"", path);
  }
  const std::vector<absl::string_view> pieces = absl::StrSplit(pem, "BEGIN CERTIFICATE-");
  for (size_t number = 2; number < pieces.size(); ++number) {
    if (certificates.emplace_back(next()) == nullptr)
      return Invalid("%s: certificate %d is damaged", path, number);
  }
  return certificates;
}

// OpenSSL refuses keys and signatures that are too weak.
absl::Status CheckUsable(const std::vector<Owned<X509>>& chain, const std::string& path) {
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  ERR_clear_error();
  bool is_usable = SSL_CTX_use_certificate(context.get(), chain[0].get()) == 1;
  for (size_t i = 1; i < chain.size() && is_usable; ++i)
    is_usable = SSL_CTX_add1_chain_cert(context.get(), chain[i].get()) == 1;
  if (is_usable) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return Invalid("%s: OpenSSL refuses it: %s", path,
                 reason != nullptr ? reason : "no reason given");
}

}  // namespace

absl::StatusOr<Tls> Tls::Read(const std::string& certificate, const std::string& key,
                              const std::string& client_authorities) {
  Tls tls;
  ASSIGN_OR_RETURN(tls.certificate, ReadTextFile(certificate));
  ASSIGN_OR_RETURN(tls.key, ReadTextFile(key));
  ASSIGN_OR_RETURN(const auto chain, ReadCertificates(tls.certificate, certificate));
  RETURN_IF_ERROR(CheckUsable(chain, certificate));
  const Owned<EVP_PKEY> private_key(
      PEM_read_bio_PrivateKey(Reader(tls.key).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  if (private_key == nullptr) {
    return Invalid("%s: expected a private key in PEM, with no password", key);
  }
  if (X509_check_private_key(chain[0].get(), private_key.get()) != 1) {
    return Invalid("%s is not the key of the first certificate in %s", key, certificate);
  }
  if (client_authorities.empty()) return tls;
  ASSIGN_OR_RETURN(tls.client_authorities, ReadTextFile(client_authorities));
  RETURN_IF_ERROR(ReadCertificates(tls.client_authorities, client_authorities).status());
  return tls;
}

}  // namespace bitsift::api
