// From a command's flags to a client, and from a failure to connect back to the flags.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "clients/cpp/client.h"
#include "clients/cpp/commands.h"

namespace bitsift {

// Reads the files that the flags name. From then on gRPC's log is kept for Explain, and not
// printed, unless GRPC_VERBOSITY asks for it.
absl::StatusOr<ClientOptions> ReadAccess(const AccessFlags& access);

absl::StatusOr<Client> Connect(const std::string& server, const AccessFlags& access);

// If a call did not reach the server, or was not let in, says why and which flag would help. Any
// other status stays as it is.
absl::Status Explain(const absl::Status& status, const std::string& server,
                     const AccessFlags& access);

// With a time limit, and with failures explained.
absl::StatusOr<v1::ListModelsResponse> ListModels(const Client& client, const std::string& server,
                                                  const AccessFlags& access);

}  // namespace bitsift
