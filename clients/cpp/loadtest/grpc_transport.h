#pragma once

#include <memory>
#include <string>

#include "clients/cpp/client_options.h"
#include "clients/cpp/loadtest/transport.h"

namespace bitsift {

// Calls Generate over `connections` connections in turn, and never sends a request twice. It waits
// a few seconds for the connections. `options` are such as Client::Create takes.
std::unique_ptr<LoadTransport> OpenGrpcTransport(const std::string& address,
                                                 const ClientOptions& options, int connections);

}  // namespace bitsift
