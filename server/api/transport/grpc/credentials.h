#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "base/replaceable.h"
#include "server/api/transport/tls.h"

namespace bitsift::api {

// Each handshake uses what `tls` then has. It must outlive the server. Null gives no TLS.
std::shared_ptr<grpc::ServerCredentials> MakeCredentials(const Replaceable<Tls>* tls);

}  // namespace bitsift::api
