#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "clients/cpp/loadtest/openai/endpoint.h"
#include "clients/cpp/loadtest/openai/request_body.h"
#include "clients/cpp/loadtest/transport.h"

namespace bitsift {

// Streams completions, with a connection for each open request, and keeps connections for later
// requests. So it raises the process's limit on open files as far as it may.
//
// A request's status is RESOURCE_EXHAUSTED for the HTTP statuses that ask a client to come back
// later, UNKNOWN for any other but 200, UNAVAILABLE if none came, and DATA_LOSS for a bad stream.
absl::StatusOr<std::unique_ptr<LoadTransport>> OpenHttpTransport(ApiEndpoint endpoint,
                                                                 RequestDialect dialect);

}  // namespace bitsift
